#include "cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "base/format.h"
#include "base/workspace.h"
#include "cpu/experts.h"
#include "cpu/kernels.h"
#include "cpu/machine.h"
#include "cpu/sampling.h"

namespace tessera {
namespace cpu {
namespace {

const Kernels& kernels_of([[maybe_unused]] CpuPath path) {
#ifdef __x86_64__
  if (path == CpuPath::amx) return amx_kernels;
  if (path == CpuPath::avx512_bf16) return avx512_bf16_kernels;
  if (path == CpuPath::avx512) return avx512_kernels;
  if (path == CpuPath::avx512_bw) return avx512_bw_kernels;
  if (path == CpuPath::avx2) return avx2_kernels;
#endif
  return portable_kernels;
}

bool is_quantized(const Weight& weight) { return weight.quantization.codes != Codes::none; }

// Each call has finished when it returns, so markers and graphs have nothing to do.
class CpuBackend final : public SamplingBackend {
 public:
  CpuBackend(int num_threads, CpuPath path) : pool_(num_threads), path_(path), kernels_(kernels_of(path)) {}

  DeviceInfo info() const override {
    const int count = pool_.num_threads();
    return {.name = format_text("CPU ({}, {} thread{})", name_of(path_), count, count == 1 ? "" : "s"),
            .free_bytes = available_memory_bytes()};
  }

  DType activation_dtype(DType /*weight_dtype*/) const override { return DType::fp32; }

  int64_t scratch_bytes(const Workload& workload) const override {
    if (workload.heads.size > max_head_size) {
      fail("the model's attention heads have size {}, but the CPU back end runs at most {}", workload.heads.size,
           max_head_size);
    }
    Workspace measured;
    carve(workload, measured);
    return measured.used_bytes();
  }

  void configure(const Workload& workload, void* scratch) override {
    Workspace workspace(scratch);
    context_ = carve(workload, workspace);
    context_.pool = &pool_;
    context_.reads_one_stream = kernels_.packing.lanes == 16 && is_amd();
  }

  const Stream& stream() const override { return stream_; }
  Buffer allocate(int64_t bytes) override { return stream_.allocate(bytes); }
  Buffer allocate_staging(int64_t bytes) override { return stream_.allocate(bytes); }

  // Threads that pack neighbouring rows would all meet the same new huge page, and Linux would clear one for each.
  Buffer allocate_weights(int64_t bytes) override {
    constexpr int64_t part_bytes = 8 << 20, least_page_bytes = 4096;
    Buffer buffer = allocate(bytes);
    pool_.run(ceil_div(bytes, part_bytes), [&](int64_t part, int) {
      const int64_t end = std::min((part + 1) * part_bytes, bytes);
      for (int64_t at = part * part_bytes; at < end; at += least_page_bytes) buffer.get()[at] = {};
    });
    return buffer;
  }

  // A huge page would be spent at each place. A small allocation starts within a page, so the hint is refused.
  Buffer allocate_cache(int64_t bytes) override {
    Buffer buffer = allocate(bytes);
    madvise(buffer.get(), bytes, MADV_NOHUGEPAGE);
    return buffer;
  }

  int64_t weight_bytes(const Weight& weight) const override {
    if (weight.num_inputs > max_rounded_pieces * block_depth) {
      fail("a weight has {} inputs, but the CPU back end runs at most {}", weight.num_inputs,
           max_rounded_pieces * block_depth);
    }
    if (!is_quantized(weight)) return panels(weight).bytes();
    check_supported(weight.quantization);
    return code_panels(weight).bytes();
  }

  void pack_rows(const Weight& weight, int32_t first_row, const HostRows& rows) override {
    if (is_quantized(weight)) return code_panels(weight).pack_rows(pool_, first_row, rows);
    panels(weight).pack_rows(pool_, first_row, rows);
  }

  void pack_codes(const Weight& weight, int32_t first_row, const HostCodes& rows) override {
    code_panels(weight).pack_codes(pool_, first_row, rows);
  }

  void randomize(const Weight& weight, uint64_t seed, float deviation) override {
    if (is_quantized(weight)) return code_panels(weight).randomize(pool_, seed, deviation);
    panels(weight).randomize(pool_, seed, deviation);
  }

  void upload(void* to, const void* from_host, int64_t bytes) override { copy(to, from_host, bytes); }
  void download(void* to_host, const void* from, int64_t bytes) override { copy(to_host, from, bytes); }

  void copy(void* to, const void* from, int64_t bytes) override { stream_.copy(to, from, bytes); }

  void mark(int /*marker*/) override {}
  void wait(int /*marker*/) override {}
  void run_graph(const GraphKey& /*key*/, const std::function<void()>& enqueue) override { enqueue(); }

  void prepare(const Batch& batch) override {
    std::fill_n(batch.slots, batch.num_page_groups * batch.num_tokens, -1);
    int32_t token = 0;
    for (int32_t index = 0; index < batch.num_slices; ++index) {
      Slice& slice = batch.slices[index];
      if (slice.num_tokens > 0 && batch.tokens[token] == pending_token) {
        batch.tokens[token] = batch.rows[slice.row].token;
        slice.position = batch.rows[slice.row].position;
      }
      for (int32_t position = slice.position; position < slice.position + slice.num_tokens; ++position, ++token) {
        batch.positions[token] = position;
        batch.token_slices[token] = index;
        for (int32_t group = 0; group < batch.num_page_groups; ++group) {
          const int32_t page = batch.pages[batch.page_index(slice.first_page, position / batch.page_size, group)];
          batch.slots[group * batch.num_tokens + token] = page * batch.page_size + position % batch.page_size;
        }
      }
    }
    for (; token < batch.num_tokens; ++token) {
      batch.tokens[token] = 0;
      batch.positions[token] = 0;
      batch.token_slices[token] = -1;
    }
    for (int32_t i = 0; i < batch.num_samples; ++i) {
      const SampleRow& sample = batch.samples[i];
      batch.sampled_from[i] = 0;
      if (sample.slice < 0) continue;
      const Slice& slice = batch.slices[sample.slice];
      batch.sampled_from[i] = slice.first_token + slice.num_tokens - 1 - sample.back;
    }
  }

  void embed(const Embed& op) override {
    const int width = op.table.num_inputs;
    for_each_row(pool_, op.batch.num_tokens, 8 * width, [&](int64_t token) {
      float* out = row_of(op.residual, token);
      const int32_t id = op.batch.tokens[token];
      if (id >= op.table.num_outputs) {
        std::copy_n(row_of(op.virtual_tokens, id - op.table.num_outputs), width, out);
      } else {
        std::fill_n(out, width, -0.f);  // adding to -0 changes no value, not even a zero's sign
        add_row(op.table, id, op.scale, out);
      }
      if (op.position_table.data != nullptr) panels(op.position_table).add_row(op.batch.positions[token], 1, out);
    });
  }

  void rope_angles(const RopeAngles& op) override {
    const int half = op.out.num_columns / 2;
    for_each_row(pool_, op.batch.num_tokens, 40 * half, [&](int64_t token) {
      const int32_t index = op.batch.token_slices[token];
      const Slice slice = index < 0 ? Slice{} : op.batch.slices[index];
      const bool is_long = slice.long_context != 0 && op.long_frequencies != nullptr;
      const float* frequencies = is_long ? op.long_frequencies : op.frequencies;
      const int32_t position = op.batch.positions[token];
      int32_t positions[] = {position, position};
      if (op.two_positions && slice.prefix_keys > 0) {
        positions[0] = std::min(position, slice.prefix_keys - 1);
        positions[1] = position - positions[0];
      }
      float* out = row_of(op.out, token);
      for (int i = 0; i < half; ++i) {
        const float angle = static_cast<float>(positions[i < half / 2 ? 0 : 1]) * frequencies[i];
        out[i] = op.magnitude * std::cos(angle);
        out[half + i] = op.magnitude * std::sin(angle);
      }
    });
  }

  void route(const Route& op) override {
    cpu::route(pool_, op);
    kernels_.quantize(context_, op.out.first_rows(op.routing.offsets[op.routing.num_experts]), op.quantized);
  }

  void copy_pages(const CopyPages& op) override {
    for_each_row(pool_, op.num_caches * op.num_copies, op.page_bytes / 8, [&](int64_t index) {
      std::byte* cache = static_cast<std::byte*>(op.first_cache) + index / op.num_copies * op.cache_stride_bytes;
      const int32_t* pair = op.pairs + index % op.num_copies * 2;
      std::memcpy(cache + pair[1] * op.page_bytes, cache + pair[0] * op.page_bytes, op.page_bytes);
    });
  }

  void combine(const Combine& op) override { cpu::combine(pool_, op); }
  void adapt(const Adapt& op) override { kernels_.adapt(context_, op); }
  void add_norm(const AddNorm& op) override { kernels_.add_norm(context_, op); }
  void linear(const Linear& op) override { kernels_.linear(context_, op); }
  void rope_store(const RopeStore& op) override { kernels_.rope_store(context_, op); }
  void attention(const Attention& op) override { kernels_.attention(context_, op); }

 private:
  ThreadPool& pool() override { return pool_; }
  const Kernels& kernels() const override { return kernels_; }

  Panels panels(const Weight& weight) const { return {weight, kernels_.packing}; }
  CodePanels code_panels(const Weight& weight) const { return {weight, kernels_.packing}; }

  void add_row(const Weight& table, int32_t row, float scale, float* out) const {
    is_quantized(table) ? code_panels(table).add_row(row, scale, out) : panels(table).add_row(row, scale, out);
  }

  Context carve(const Workload& workload, Workspace& workspace) const {
    return {.scratch = workspace.take<ThreadScratch>(pool_.num_threads()),
            .first_tiles = workspace.take<int32_t>(workload.limits.max_slices + 1),
            .rounded = workspace.take<std::byte>(rounded_bytes),
            .partials = workspace.take<float>(max_partial_floats)};
  }

  Stream stream_;
  ThreadPool pool_;
  CpuPath path_;
  const Kernels& kernels_;
  Context context_;
};

CpuPath requested_path() {
  const char* name = std::getenv("TESSERA_CPU_PATH");
  if (name == nullptr || *name == '\0') return fastest_cpu_path();
  for (const CpuPath path : cpu_paths) {
    if (name_of(path) == name) return path;
  }
  fail("TESSERA_CPU_PATH is {:?}. Set it to portable, avx2, avx512bw, avx512, avx512bf16 or amx, or unset it.",
       std::string_view(name));
}

}  // namespace
}  // namespace cpu

std::string_view name_of(CpuPath path) {
  constexpr std::array names{"portable", "avx2", "avx512bw", "avx512", "avx512bf16", "amx"};
  return names.at(static_cast<size_t>(path));
}

CpuPath best_cpu_path([[maybe_unused]] bool wants_amx) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (!avx512) return CpuPath::avx2;
    if (!__builtin_cpu_supports("avx512vnni")) return CpuPath::avx512_bw;
    if (!__builtin_cpu_supports("avx512bf16")) return CpuPath::avx512;
    return wants_amx && cpu::enable_amx() ? CpuPath::amx : CpuPath::avx512_bf16;
  }
#endif
  return CpuPath::portable;
}

CpuPath fastest_cpu_path() {
  const CpuPath best = best_cpu_path();
#ifdef __x86_64__
  // A Xeon's vector units multiply pairs of bf16 more slowly than they widen them and multiply floats.
  if (best == CpuPath::avx512_bf16 && __builtin_cpu_is("intel")) return CpuPath::avx512;
#endif
  return best;
}

std::unique_ptr<Backend> make_cpu_backend(int num_threads) {
  return make_cpu_backend(num_threads, cpu::requested_path());
}

std::unique_ptr<Backend> make_cpu_backend(int num_threads, CpuPath path) {
  if (num_threads < 0 || num_threads > max_cpu_threads) {
    fail("--threads is {}, but must be from 1 to {}, or 0 for every usable core", num_threads, max_cpu_threads);
  }
  if (const CpuPath best = best_cpu_path(path == CpuPath::amx); path > best) {
    fail("this processor lacks {}{}. Set TESSERA_CPU_PATH to {}, or unset it.", name_of(path),
         path == CpuPath::amx ? ", or Linux withholds it" : "", name_of(best));
  }
  if (num_threads == 0) num_threads = std::min(cpu::usable_cores(), max_cpu_threads);
  return std::make_unique<cpu::CpuBackend>(num_threads, path);
}

}  // namespace tessera
