// Makes a catalogue entry of one instance of gemm().
#pragma once

#include "catalogue/element_types.h"
#include "catalogue/entries.h"
#include "tessera/tile/gemm.cuh"

namespace tessera::tile::detail {

// With `any_order`, A and B may each be row-major or column-major. Without, both run along the depth.
template <tile::GemmConfig config, ElementType operands, ElementType sum, ElementType result, bool any_order = true>
struct Instance {
  using In = const TypeOf<operands>;
  using Out = TypeOf<result>;
  using LayoutA = std::conditional_t<any_order, AnyMajor, RowMajor>;
  using LayoutB = std::conditional_t<any_order, AnyMajor, ColumnMajor>;

  static CatalogueEntry named(std::string_view name) {
    CatalogueEntry entry{name, config, operands, sum, result, {}, {}, attempt<true>, attempt<false>, workspace_bytes};
    if (!any_order) entry.a_order = Major::row, entry.b_order = Major::column;
    return entry;
  }

  template <bool launches>
  static GemmStatus attempt(const GemmCall& given) {
    const BatchSpacing c_spacing = given.options.batch.c;
    if (given.c.data == nullptr && c_spacing.pointers == nullptr && c_spacing.stride != 0) return batch_without_c;
    const GemmCall call = canonical(given);
    if (const GemmStatus status = check_match(named({}), call); !status) return status;
    const auto a = view_of<In, LayoutA>(call.a);
    const auto b = view_of<In, LayoutB>(call.b);
    const auto c = view_of<const Out, RowMajor>(call.c);
    const auto d = view_of<Out, RowMajor>(call.d);
    return launches ? gemm<config, TypeOf<sum>>(a, b, c, d, call.options)
                    : can_run_gemm<config, TypeOf<sum>>(a, b, c, d, call.options);
  }

  static size_t workspace_bytes(const GemmCall& given) {
    const GemmCall call = canonical(given);
    return gemm_workspace_bytes<TypeOf<sum>>(view_of<In>(call.a), view_of<In>(call.b), call.options);
  }
};

inline constexpr tile::GemmConfig on_hopper{.kernel = GemmKernel::hopper}, on_sm80{.kernel = GemmKernel::sm80},
    on_simt{.kernel = GemmKernel::simt};

}  // namespace tessera::tile::detail
