// Picks a kernel for a GEMM and launches it. Only kernels that the types, the layouts and the compiler's targets
// could call for are instantiated.
#pragma once

#include "tessera/tile/arch/gpu_path.h"
#include "tessera/tile/gemm/checks.h"
#include "tessera/tile/gemm/mma_core.cuh"
#include "tessera/tile/gemm/multistage_gemm.cuh"
#include "tessera/tile/gemm/reductions.cuh"
#include "tessera/tile/gemm/simt_core.cuh"
#include "tessera/tile/gemm/tma_gemm.cuh"
#include "tessera/tile/gemm/wmma_core.cuh"

namespace tessera::tile::detail {

inline GemmStatus status_of(cudaError_t error) { return {error == cudaSuccess ? nullptr : cudaGetErrorString(error)}; }

// A kernel's answer. If it declined, another may still do the job.
struct Attempt {
  GemmStatus status;
  bool declined = false;
};

inline constexpr Attempt not_compiled{{"This kernel was not compiled for this GPU. Hopper's needs sm_90a."}, true};

template <Contiguous a, Contiguous b, class ValueA, class ValueB, bool strided>
inline constexpr bool suits_tma =
    strided && (sizeof(ValueA) == 2 || (a != Contiguous::along_columns && b != Contiguous::along_columns));

template <tile::GemmConfig config, Contiguous a_order, Contiguous b_order, class Source, class Output>
struct GemmLauncher {
  using Ops = typename Source::Operands;
  using A = typename Ops::A::Value;
  using B = typename Ops::B::Value;
  using Sum = typename Output::Sum;
  using Math = Arithmetic<A, B, Sum, config.xor_bits>;

  const Source& source;
  const Output& output;
  cudaStream_t stream;
  bool launches;  // or only checks
  Device device{};

  GemmStatus run() {
    if (const cudaError_t error = query_device(device); error != cudaSuccess) return status_of(error);
    if constexpr (config.kernel == GemmKernel::automatic) {
      return automatic().status;
    } else if constexpr (config.kernel == GemmKernel::gemv) {
      return gemv();
    } else if constexpr (config.kernel == GemmKernel::hopper) {
      return hopper().status;
    } else {
      return multistage<config.kernel, config.tile == Coord{} ? Math::largest_tile(config.kernel) : config.tile>()
          .status;
    }
  }

 private:
  static constexpr bool has_hopper = Math::hopper && some_pass_is_for<900, 900> && suits_tma < a_order, b_order, A, B,
                        Ops::A::is_strided &&Ops::B::is_strided && !Source::is_grouped > ;

  // Without what is passed at run time, so that configurations share kernels.
  static constexpr tile::GemmConfig kernel_config(Coord size, int stages = 0) {
    tile::GemmConfig result = config;
    result.kernel = GemmKernel::automatic, result.tile = size, result.stages = stages, result.cluster = 0;
    return result;
  }

  Attempt automatic() const {
    const GpuPath path = requested_gpu_path();
    if (path == GpuPath::unknown) return {{unknown_gpu_path}};
    Attempt attempt = not_compiled;
    if constexpr (has_hopper) {
      if (path != GpuPath::sm80) attempt = hopper();
    }
    if constexpr (Math::sm80 && some_pass_is_for<800>) {
      if (attempt.declined) attempt = sized<GemmKernel::sm80>();
    }
    if constexpr (!Math::sm80 || some_pass_is_for<0, 799>) {
      if (attempt.declined) attempt = sized<Math::wmma ? GemmKernel::wmma : GemmKernel::simt>();
    }
    return attempt;
  }

  // Small tiles, if large ones would not fit or would leave most of the chip idle. A mere stand-in for Hopper's kernel
  // goes without.
  template <GemmKernel kernel>
  Attempt sized() const {
    constexpr Coord large = Math::largest_tile(kernel);
    if constexpr (!Source::is_grouped && !(has_hopper && !some_pass_is_for<0, 899>)) {
      const Coord extent = source.first.extent;
      const int chunks_bytes = Math::num_warps(kernel, large) * sizeof(SumChunk<Sum>);
      if (extent.row <= 64 || extent.column <= 64 || chunks_bytes > device.shared_bytes ||
          (can_count(large) && 2 * source.schedule(large, 1, output.num_splits).size() < device.num_sms)) {
        return multistage<kernel, Coord{64, 64}>();
      }
    }
    return multistage<kernel, large>();
  }

  bool can_count(Coord size) const {
    return is_countable(source.first.extent, size, source.spacing.count, output.num_splits);
  }

  // Calls `use` with whether each operand runs along the depth, as types.
  template <bool matters, class Use, class... Known>
  Attempt with_directions(Use use, Known... known) const {
    constexpr Contiguous order = !matters ? Contiguous::along_rows : sizeof...(known) == 0 ? a_order : b_order;
    if constexpr (sizeof...(known) == 2) {
      return use(known...);
    } else if constexpr (order == Contiguous::unknown && !Source::is_grouped) {
      return runs_along_rows(strides<sizeof...(known)>()) ? with_directions<matters>(use, known..., std::true_type{})
                                                          : with_directions<matters>(use, known..., std::false_type{});
    } else {
      constexpr bool along_depth = order != Contiguous::along_columns;
      return with_directions<matters>(use, known..., std::bool_constant<along_depth>{});
    }
  }

  template <int operand>
  Strided strides() const {
    if constexpr (operand == 0) {
      return source.first.a.layout;
    } else {
      return source.first.b.layout;
    }
  }

  Attempt hopper() const {
    return with_directions < sizeof(A) ==
           2 > ([&](auto a, auto b) { return hopper_along<decltype(a)::value, decltype(b)::value>(); });
  }

  template <bool a_along_depth, bool b_along_depth>
  Attempt hopper_along() const {
    using Gemm = TmaGemm<kernel_config(config.tile), a_along_depth, b_along_depth, Source, Output>;
    if (!has_body(tma_gemm<Gemm>)) return not_compiled;
    if (!can_count({64, 64})) return {too_many_tiles};
    typename Gemm::Parameters p{.source = source, .output = output};
    if (!Gemm::plan(p, device.num_sms, config.cluster, config.stages)) {
      return {{"The Hopper kernel needs A's and B's addresses and strides to be multiples of 16 bytes, no arrays of "
               "pointers to them, an even depth for 8-bit types and, but for 16-bit types, a row-major A and a "
               "column-major B. Leave .kernel out."},
              true};
    }
    // A serial split waits for earlier blocks, which a persistent grid might not yet have started.
    const int size = p.schedule.size();
    const int num_workers = output.split_turns != nullptr ? size : balanced_workers(size, device.num_sms / p.cluster);
    return {start(tma_gemm<Gemm>,
                  {.grid = dim3(num_workers * p.cluster),
                   .threads = Gemm::threads,
                   .shared_bytes = Gemm::shared_bytes,
                   .cluster = dim3(p.cluster),
                   .stream = stream,
                   .overlap = true},
                  p)};
  }

  // ldmatrix cannot transpose bytes, so narrower types are turned on their way into shared memory.
  template <GemmKernel kernel, Coord size>
  Attempt multistage() const {
    constexpr bool matters = kernel == GemmKernel::simt || element_bits<PartOf<A>> >= 16;
    return with_directions<matters>(
        [&](auto a, auto b) { return multistage_along<kernel, size, decltype(a)::value, decltype(b)::value>(); });
  }

  template <GemmKernel kernel, Coord size, bool a_along_depth, bool b_along_depth>
  Attempt multistage_along() const {
    // Stages set a kernel's limit of shared memory, which calls on other threads must not lower.
    constexpr tile::GemmConfig shape = kernel_config(size, config.stages);
    constexpr int warps = Math::num_warps(kernel, size);
    using Core = std::conditional_t<
        kernel == GemmKernel::sm80, MmaCore<shape, warps, A, B, Sum, a_along_depth, b_along_depth>,
        std::conditional_t<kernel == GemmKernel::wmma, WmmaCore<shape, warps, A, Sum, a_along_depth, b_along_depth>,
                           SimtCore<shape, warps, Sum, a_along_depth, b_along_depth>>>;
    using Gemm = MultistageGemm<size, config.stages, warps, Core, Source, Output>;
    // tf32 across the depth is padded, and a default tile must leave every chip room for two stages.
    if constexpr (config.tile == Coord{} && 2 * Gemm::stage_bytes > sm80_shared_bytes) {
      constexpr Coord half =
          size.row > size.column ? Coord{size.row / 2, size.column} : Coord{size.row, size.column / 2};
      return multistage_along<kernel, half, a_along_depth, b_along_depth>();
    } else {
      return start_multistage<Gemm>();
    }
  }

  template <class Gemm>
  Attempt start_multistage() const {
    if (!has_body(multistage_gemm<Gemm>)) return not_compiled;
    constexpr Coord size{Gemm::tile_rows, Gemm::tile_columns};
    const int num_stages = Gemm::stages_for(device.shared_bytes);
    const int stages_bytes = num_stages * Gemm::stage_bytes, chunks_bytes = Gemm::num_warps * sizeof(SumChunk<Sum>);
    const int shared_bytes = stages_bytes > chunks_bytes ? stages_bytes : chunks_bytes;
    if (num_stages < 2 || shared_bytes > device.shared_bytes) {
      return {{"This GPU has too little shared memory for the .tile and .stages. Choose smaller ones."}};
    }
    typename Gemm::Parameters p{.source = source, .output = output, .num_stages = num_stages};
    int num_blocks = device.num_sms * (device.shared_bytes / shared_bytes);
    if constexpr (!Source::is_grouped) {
      if (!can_count(size)) return {too_many_tiles};
      p.schedule = source.schedule(size, Gemm::step_depth, output.num_splits);
      num_blocks = p.schedule.size();
    }
    return {start(multistage_gemm<Gemm>,
                  {.grid = dim3(num_blocks), .threads = Gemm::threads, .shared_bytes = shared_bytes, .stream = stream},
                  p)};
  }

  GemmStatus gemv() const {
    if (output.num_splits > 1) return {"The GEMV kernel takes no split."};
    if (!can_count({gemv_side, 1})) return too_many_tiles;
    const GemmSchedule schedule = source.schedule({gemv_side, 1}, 1, 1);
    return start(gemv_kernel<Configured<kernel_config({})>, Source, Output>,
                 {.grid = dim3(schedule.size()), .threads = gemv_side * gemv_side, .stream = stream}, source, output,
                 schedule);
  }

  template <class Kernel, class... Arguments>
  GemmStatus start(Kernel kernel, const Launch& how, const Arguments&... arguments) const {
    return launches ? status_of(launch(kernel, how, arguments...)) : GemmStatus{};
  }
};

// With no epilogue, a product and its transpose can share a kernel.
template <class Sum, class Scalar, bool flip, class Epilogue>
Finish<Sum, Scalar, Epilogue, flip && !std::is_same_v<Epilogue, tile::Chain<>>> make_finish(const GemmOptions& options,
                                                                                            const Epilogue& epilogue) {
  return {.alpha = scalar_as<Scalar>(options.alpha),
          .beta = scalar_as<Scalar>(options.beta),
          .reads_c = options.beta.real != 0 || options.beta.imag != 0,
          .epilogue = epilogue};
}

template <class Ref, class Source, class Output>
GemmStatus launch_reduction(const Addends<Ref>& addends, const Source& source, const Output& output,
                            cudaStream_t stream) {
  const GemmSchedule schedule = source.schedule({reduction_rows, warp_threads}, 1, 1);
  return status_of(launch(reduction_kernel<Ref, Source, Output>,
                          {.grid = dim3(schedule.size()), .threads = reduction_rows * warp_threads, .stream = stream},
                          addends, source, output, schedule));
}

template <tile::GemmConfig config, bool flip, class Group, class Source, class Output>
GemmStatus launch_gemm(const Source& source, const Output& output, cudaStream_t stream, bool launches) {
  constexpr Contiguous a = contiguous<decltype(Group::a.layout)>, b = contiguous<decltype(Group::b.layout), true>;
  constexpr tile::GemmConfig oriented_config = [] {
    tile::GemmConfig result = config;
    if (flip) result.conjugate_a = config.conjugate_b, result.conjugate_b = config.conjugate_a;
    return result;
  }();
  return GemmLauncher<oriented_config, flip ? b : a, flip ? a : b, Source, Output>{source, output, stream, launches}
      .run();
}

template <tile::GemmConfig config, class Sum, class Scalar, bool flip, class Group, class Epilogue>
GemmStatus run_batch(const Group& first, const GemmOptions& options, const Epilogue& epilogue, bool launches) {
  Batch<decltype(operands_of<flip>(first))> source{operands_of<flip>(first), options.batch};
  if (flip) source.spacing.a = options.batch.b, source.spacing.b = options.batch.a;
  auto output = make_finish<Sum, Scalar, flip>(options, epilogue);
  if (!output.reads_c) source.spacing.c = {};

  const SplitSpace space = SplitSpace::of(first.extent, options, sizeof(Sum));
  const bool is_parallel = options.split.count > 1 && options.split.parallel;
  output.num_splits = options.split.count;
  output.split_sums = static_cast<Sum*>(options.workspace);
  output.matrix_size = space.matrix_size;
  if (is_parallel) output.split_stride = space.matrix_size * options.batch.count;
  if (space.counters_bytes > 0 && launches) {
    output.split_turns = reinterpret_cast<int32_t*>(static_cast<char*>(options.workspace) + space.sums_bytes);
    const cudaError_t error = cudaMemsetAsync(output.split_turns, 0, space.counters_bytes, options.stream);
    if (error != cudaSuccess) return status_of(error);
  }

  const GemmStatus status = launch_gemm<config, flip, Group>(source, output, options.stream, launches);
  if (!status || !launches || !is_parallel) return status;
  const TensorRef<const Sum, SplitLayout> parts{output.split_sums, {source.first.extent.column}};
  return launch_reduction(
      Addends<std::decay_t<decltype(parts)>>{parts, output.num_splits, {output.split_stride}, space.matrix_size},
      source, output, options.stream);
}

template <tile::GemmConfig config, class Sum, bool grouped, class A, class B, class C, class D>
inline constexpr GemmFault fault_of =
    find_fault<config, Sum, typename RefTraits<A>::Element, typename RefTraits<B>::Element,
               typename RefTraits<C>::Element, typename RefTraits<D>::Element>(
        suits_tma<contiguous<typename RefTraits<A>::Layout>, contiguous<typename RefTraits<B>::Layout, true>,
                  typename RefTraits<A>::Value, typename RefTraits<B>::Value,
                  RefTraits<A>::is_strided && RefTraits<B>::is_strided && !grouped>,
        grouped);

template <tile::GemmConfig config, class Chosen, class A, class B, class C, class D, class Epilogue>
GemmStatus run_gemm(const A& a, const B& b, const C& c, const D& d, const GemmOptions& options,
                    const Epilogue& epilogue, bool launches) {
  using Group = GemmGroup<decltype(a.ref()), decltype(b.ref()), decltype(d.ref()), decltype(c.ref())>;
  using Sum = SumOf<Chosen, decltype(a.load({})), decltype(b.load({}))>;
  using Scalar = ScalarOf<Sum, decltype(c.load({})), decltype(d.load({}))>;
  if constexpr (is_sound<fault_of<config, Sum, false, decltype(Group::a), decltype(Group::b), decltype(Group::c),
                                  decltype(Group::d)>,
                         is_epilogue<Epilogue, Scalar>>()) {
    if (const GemmStatus status = check_arguments<Sum, Scalar>(a, b, c, d, options); !status) return status;
    if (d.size() == 0 || options.batch.count == 0) return {};
    const Group first{a.ref(), b.ref(), c.ref(), d.ref(), d.extent, a.extent.column};
    constexpr Contiguous order =
        config.kernel == GemmKernel::gemv ? Contiguous::along_rows : contiguous<decltype(d.layout)>;
    if constexpr (order == Contiguous::unknown) {
      if (!runs_along_rows(d.layout)) return run_batch<config, Sum, Scalar, true>(first, options, epilogue, launches);
    }
    return run_batch < config, Sum, Scalar, order == Contiguous::along_columns > (first, options, epilogue, launches);
  } else {
    return {};
  }
}

}  // namespace tessera::tile::detail
