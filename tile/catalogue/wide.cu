// The catalogue's GEMMs of 32 bits and more.
#include "catalogue/entry.cuh"

namespace tessera::tile::detail {

std::vector<CatalogueEntry> wide_entries() {
  using Type = ElementType;
  return {
      Instance<on_hopper, Type::tf32, Type::fp32, Type::fp32, false>::named("hopper_tf32"),
      Instance<on_sm80, Type::tf32, Type::fp32, Type::fp32, false>::named("sm80_tf32"),
      Instance<on_simt, Type::fp32, Type::fp32, Type::fp32>::named("simt_fp32"),
      Instance<on_sm80, Type::fp64, Type::fp64, Type::fp64>::named("sm80_fp64"),
      Instance<on_simt, Type::complex_fp32, Type::complex_fp32, Type::complex_fp32, false>::named("simt_complex_fp32"),
      Instance<on_sm80, Type::complex_fp64, Type::complex_fp64, Type::complex_fp64, false>::named("sm80_complex_fp64"),
  };
}

}  // namespace tessera::tile::detail
