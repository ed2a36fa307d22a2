// The catalogue's GEMMs of 16-bit floats.
#include "catalogue/entry.cuh"

namespace tessera::tile::detail {

std::vector<CatalogueEntry> half_entries() {
  using Type = ElementType;
  constexpr tile::GemmConfig on_wmma{.kernel = GemmKernel::wmma};
  return {
      Instance<on_hopper, Type::bf16, Type::fp32, Type::bf16>::named("hopper_bf16"),
      Instance<on_sm80, Type::bf16, Type::fp32, Type::bf16>::named("sm80_bf16"),
      Instance<on_hopper, Type::fp16, Type::fp32, Type::fp16>::named("hopper_fp16"),
      Instance<on_sm80, Type::fp16, Type::fp32, Type::fp16>::named("sm80_fp16"),
      Instance<on_wmma, Type::fp16, Type::fp32, Type::fp16, false>::named("wmma_fp16"),
  };
}

}  // namespace tessera::tile::detail
