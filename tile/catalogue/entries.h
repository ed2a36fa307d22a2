// The catalogue's parts, which compile side by side.
#pragma once

#include <vector>

#include "tessera/tile/catalogue.h"

namespace tessera::tile::detail {

std::vector<CatalogueEntry> half_entries();
std::vector<CatalogueEntry> narrow_entries();
std::vector<CatalogueEntry> wide_entries();

// The same product with a C, and with a row-major D.
GemmCall canonical(GemmCall call);

// Whether a canonical call has the entry's types, orders and arithmetic.
GemmStatus check_match(const CatalogueEntry& entry, const GemmCall& call);

}  // namespace tessera::tile::detail
