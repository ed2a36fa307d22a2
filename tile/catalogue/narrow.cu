// The catalogue's GEMMs of 8 bits and fewer.
#include "catalogue/entry.cuh"

namespace tessera::tile::detail {

std::vector<CatalogueEntry> narrow_entries() {
  using Type = ElementType;
  constexpr tile::GemmConfig fast{.kernel = GemmKernel::hopper, .fast_sums = true};
  constexpr tile::GemmConfig with_xor{.kernel = GemmKernel::sm80, .xor_bits = true};
  return {
      Instance<fast, Type::fp8_e4m3, Type::fp32, Type::bf16, false>::named("hopper_e4m3_fast"),
      Instance<on_hopper, Type::fp8_e4m3, Type::fp32, Type::bf16, false>::named("hopper_e4m3"),
      Instance<on_sm80, Type::fp8_e4m3, Type::fp32, Type::bf16>::named("sm80_e4m3"),
      Instance<on_hopper, Type::fp8_e5m2, Type::fp32, Type::bf16, false>::named("hopper_e5m2"),
      Instance<on_sm80, Type::fp8_e5m2, Type::fp32, Type::bf16>::named("sm80_e5m2"),
      Instance<on_hopper, Type::int8, Type::int32, Type::int32, false>::named("hopper_int8"),
      Instance<on_sm80, Type::int8, Type::int32, Type::int32>::named("sm80_int8"),
      Instance<on_sm80, Type::uint8, Type::int32, Type::int32>::named("sm80_uint8"),
      Instance<on_sm80, Type::int4, Type::int32, Type::int32>::named("sm80_int4"),
      Instance<on_sm80, Type::uint4, Type::int32, Type::int32>::named("sm80_uint4"),
      Instance<on_sm80, Type::uint1, Type::int32, Type::int32>::named("sm80_uint1_and"),
      Instance<with_xor, Type::uint1, Type::int32, Type::int32>::named("sm80_uint1_xor"),
  };
}

}  // namespace tessera::tile::detail
