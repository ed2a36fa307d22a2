// Gathers the catalogue, and matches calls to its entries.
#include <array>
#include <cstdint>
#include <utility>

#include "catalogue/entries.h"
#include "tessera/tile/arch/gpu_path.h"

namespace tessera::tile {
namespace detail {
namespace {

template <class Void>
void transpose(AnyMatrix<Void>& matrix) {
  matrix.layout.order = matrix.layout.order == Major::row ? Major::column : Major::row;
  std::swap(matrix.extent.row, matrix.extent.column);
}

}  // namespace

GemmCall canonical(GemmCall call) {
  if (call.c.data == nullptr && call.options.batch.c.pointers == nullptr) {
    call.c = {call.d.type, call.d.data, call.d.layout, call.d.extent};
    call.options.batch.c = call.options.batch.d;
  }
  if (call.d.layout.order == Major::column) {
    std::swap(call.a, call.b);
    std::swap(call.options.batch.a, call.options.batch.b);
    transpose(call.a), transpose(call.b), transpose(call.c), transpose(call.d);
  }
  return call;
}

GemmStatus check_match(const CatalogueEntry& entry, const GemmCall& call) {
  if (call.a.type != entry.operands || call.b.type != entry.operands || call.c.type != entry.result ||
      call.d.type != entry.result) {
    return {"This entry is for other element types. Ask find_gemm() for one."};
  }
  if (call.c.layout.order != call.d.layout.order) return {"C must have D's order."};
  if (entry.a_order.value_or(call.a.layout.order) != call.a.layout.order ||
      entry.b_order.value_or(call.b.layout.order) != call.b.layout.order) {
    return {"This entry needs a row-major A and a column-major B."};
  }
  if (call.xor_bits != entry.config.xor_bits) return {"The call's xor_bits must be the entry's."};
  if (entry.config.fast_sums && !call.fast_sums)
    return {"This entry keeps 14 bits of its sums. Allow it with fast_sums."};
  return {};
}

}  // namespace detail

std::string_view name_of(ElementType type) {
  constexpr std::array names{"fp64", "fp32",  "tf32", "fp16",  "bf16",  "fp8_e4m3",     "fp8_e5m2",    "int32",
                             "int8", "uint8", "int4", "uint4", "uint1", "complex_fp32", "complex_fp64"};
  return names.at(static_cast<size_t>(type));
}

std::span<const CatalogueEntry> catalogue() {
  static const std::vector<CatalogueEntry> entries = [] {
    std::vector<CatalogueEntry> all;
    for (const auto& part : {detail::half_entries(), detail::narrow_entries(), detail::wide_entries()}) {
      all.insert(all.end(), part.begin(), part.end());
    }
    return all;
  }();
  return entries;
}

const CatalogueEntry* find_gemm(const GemmCall& call) {
  const detail::GpuPath path = detail::requested_gpu_path();
  if (path == detail::GpuPath::unknown) return nullptr;
  GemmCall unsplit = call;
  unsplit.options.split = {};
  for (const CatalogueEntry& entry : catalogue()) {
    if (entry.config.kernel == GemmKernel::hopper && path == detail::GpuPath::sm80) continue;
    if (entry.can_run(unsplit)) return &entry;
  }
  return nullptr;
}

}  // namespace tessera::tile
