// Times the GPU's attention on random data, and prints a JSON line for each case.
//
//   attention_bench BATCHxQUERIESxKEYS,... [QUERY_HEADSxKV_HEADSxSIZE [bf16|fp8|int8 [WINDOW [deterministic]]]]
//
// The default is Llama 3.1 8B's heads, over a bf16 cache with no window.
#include <cmath>
#include <numeric>
#include <random>

#include "base/format.h"
#include "gpu_bench.h"

namespace tessera {
namespace {

constexpr int32_t page_size = 64;

struct Layer {
  Heads heads{32, 8, 128};
  DType cache_dtype = DType::bf16;
  int32_t window = 0;
  bool deterministic = false;
};

class Bench : GpuBench {
 public:
  void attention(const Layer& layer, int32_t num_slices, int32_t num_queries, int32_t num_keys) {
    const Heads heads = layer.heads;
    const int32_t num_pages = num_slices * ceil_div(num_keys, page_size);
    Workload workload{.heads = heads,
                      .width = 4096,
                      .page_size = page_size,
                      .limits = {num_slices * num_keys, num_slices, num_keys},
                      .windows = {layer.window, layer.window},
                      .deterministic = layer.deterministic};
    if (layer.cache_dtype != DType::bf16) workload.kv_dtype = layer.cache_dtype;
    Workspace scratch(allocate(backend_->scratch_bytes(workload)));
    const auto work = cuda::AttentionWork::carve(scratch, workload, queue_.num_sms());

    // Every key goes through `rope_store`, so that the cache holds valid codes and scales.
    RopeStore store{.qkv = random_matrix(num_slices * num_keys, (heads.num_query + 2 * heads.num_kv) * heads.size),
                    .heads = heads,
                    .batch = prepared(work, num_slices, num_keys, num_keys)};
    std::vector<KvLayer> caches(8);
    for (KvLayer& cache : caches) {
      cache = {allocate(num_pages * kv_page_bytes(heads, page_size, layer.cache_dtype)), layer.cache_dtype, num_pages};
      store.cache = cache;
      cuda::rope_store(queue_, store);
    }

    Attention op{.qkv = store.qkv.first_rows(num_slices * num_queries),
                 .heads = heads,
                 .scale = 1 / std::sqrt(static_cast<float>(heads.size)),
                 .batch = prepared(work, num_slices, num_queries, num_keys),
                 .out = random_matrix(num_slices * num_queries, heads.num_query * heads.size),
                 .window = layer.window};
    const double microseconds = time(caches.size(), false, [&](size_t call) {
      op.cache = caches[call];
      cuda::attention(queue_, op, work);
    });
    print(format_text(R"({{"batch":{},"queries":{},"keys":{},"us":{:.2f}}})", num_slices, num_queries, num_keys,
                      microseconds));
    buffers_.clear();
  }

 private:
  // The last `num_queries` tokens of each sequence, whose pages are shuffled in the same way every time.
  Batch prepared(const cuda::AttentionWork& work, int32_t num_slices, int32_t num_queries, int32_t num_keys) {
    const int32_t num_tokens = num_slices * num_queries, pages_each = ceil_div(num_keys, page_size);
    std::vector<Slice> slices(num_slices);
    for (int32_t i = 0; i < num_slices; ++i) {
      slices[i] = {i, i * num_queries, num_queries, num_keys - num_queries, i * pages_each};
    }
    std::vector<int32_t> pages(static_cast<size_t>(num_slices) * pages_each), zeros(num_tokens);
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::mt19937(1));
    const Batch batch{.num_tokens = num_tokens,
                      .num_slices = num_slices,
                      .page_size = page_size,
                      .single_tokens = num_queries == 1,
                      .slices = on_device(slices),
                      .tokens = on_device(zeros),
                      .pages = on_device(pages),
                      .positions = on_device(zeros),
                      .slots = on_device(zeros)};
    cuda::check(cudaDeviceSynchronize(), "setting up");
    cuda::prepare(queue_, batch, work);
    return batch;
  }
};

std::array<int32_t, 3> three_sizes(const std::string& text) {
  const auto sizes = split(text, 'x');
  if (sizes.size() != 3) fail("'{}' is not three sizes, like 32x8x128.", text);
  return {std::stoi(sizes[0]), std::stoi(sizes[1]), std::stoi(sizes[2])};
}

DType cache_dtype_named(const std::string& name) {
  for (const DType dtype : {DType::bf16, DType::fp8, DType::int8}) {
    if (name == name_of(dtype)) return dtype;
  }
  fail("the cache is bf16, fp8 or int8, not '{}'.", name);
}

void run(const std::vector<std::string>& words) {
  if (words.empty() || words.size() > 5 || (words.size() == 5 && words[4] != "deterministic")) {
    fail(
        "usage: attention_bench BATCHxQUERIESxKEYS,... [QUERY_HEADSxKV_HEADSxSIZE [bf16|fp8|int8 [WINDOW "
        "[deterministic]]]]");
  }
  Layer layer;
  if (words.size() > 1) {
    const auto [num_query, num_kv, size] = three_sizes(words[1]);
    layer.heads = {num_query, num_kv, size};
  }
  if (words.size() > 2) layer.cache_dtype = cache_dtype_named(words[2]);
  if (words.size() > 3) layer.window = std::stoi(words[3]);
  layer.deterministic = words.size() == 5;
  Bench bench;
  for (const std::string& shape : split(words[0], ',')) {
    const auto [num_slices, num_queries, num_keys] = three_sizes(shape);
    bench.attention(layer, num_slices, num_queries, num_keys);
  }
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) try { tessera::run({argv + 1, argv + argc}); } catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
