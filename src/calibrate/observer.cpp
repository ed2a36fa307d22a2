#include "calibrate/observer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/format.h"

namespace tessera {
namespace {

constexpr int32_t page_size = 32;

// Adds tokens to a weight's statistics. Their products are taken many at a time, however few reach an expert at once.
class Collector {
 public:
  Collector(Algebra& algebra, InputStatistics& statistics, int32_t size, bool with_products)
      : algebra_(algebra), statistics_(statistics), pending_(with_products ? size : 0, max_pending) {
    statistics = {std::vector<float>(size), std::vector<float>(size), {pending_.num_rows(), pending_.num_rows()}};
  }

  void add(const Matrix& in, int32_t first_row, int32_t end_row) {
    const auto row_at = [&](int32_t row) { return static_cast<const float*>(in.row(row)); };
    float* largest = statistics_.largest.data();
    float* magnitudes = statistics_.magnitudes.data();
    for (int32_t row = first_row; row < end_row; ++row) {
      const float* values = row_at(row);
      for (int32_t column = 0; column < in.num_columns; ++column) {
        const float magnitude = std::abs(values[column]);
        largest[column] = magnitude > largest[column] ? magnitude : largest[column];
        magnitudes[column] += magnitude;
      }
    }
    for (int32_t row = first_row; row < end_row && pending_.num_rows() > 0;) {
      const int32_t count = std::min({end_row - row, max_pending - num_pending_, 128});
      algebra_.for_each(in.num_columns, [&](int32_t column) {
        for (int32_t i = 0; i < count; ++i) pending_[column][num_pending_ + i] = row_at(row)[i * in.stride + column];
      });
      row += count;
      num_pending_ += count;
      if (num_pending_ == max_pending) flush();
    }
  }

  // Returns whether all inputs were finite.
  bool finish() {
    flush();
    HostMatrix& products = statistics_.products;
    algebra_.for_each(products.num_rows(), [&](int32_t row) {
      for (int32_t column = row + 1; column < products.num_rows(); ++column)
        products[row][column] = products[column][row];
    });
    return std::ranges::all_of(statistics_.magnitudes, [](float sum) { return std::isfinite(sum * sum); });
  }

 private:
  static constexpr int32_t max_pending = 480;  // not a power of two, whose rows would compete for the cache

  void flush() {
    if (num_pending_ > 0)
      algebra_.add_products(pending_.block(0, pending_.num_rows(), 0, num_pending_), statistics_.products);
    num_pending_ = 0;
  }

  Algebra& algebra_;
  InputStatistics& statistics_;
  HostMatrix pending_;  // a column for each token
  int32_t num_pending_ = 0;
};

}  // namespace

Observer::Observer(Backend& backend, Algebra& algebra, const Checkpoint& checkpoint, Layout& layout,
                   std::vector<std::vector<int32_t>> windows)
    : backend_(backend),
      algebra_(algebra),
      spec_(checkpoint.spec),
      weights_(layout.weights),
      windows_(std::move(windows)),
      states_(windows_.size()) {
  const auto context = static_cast<int32_t>(windows_.front().size());
  Workload workload = workload_of(spec_);
  workload.dtype = DType::fp32;
  workload.page_size = page_size;
  workload.limits = {.max_tokens = context, .max_slices = 1, .max_context = context, .max_samples = 1};
  Workspace measured;
  carve(measured, workload);
  memory_ = backend.allocate(measured.used_bytes());
  Workspace workspace(memory_.get());
  carve(workspace, workload);
  backend.configure(workload, scratch_);

  for (const MatrixSlot& slot : layout.matrices) {
    if (slot.weight.data == weights_.token_table.data || slot.weight.data == weights_.position_table.data) {
      load_plain_matrix(checkpoint, backend, slot);
    }
  }
  for (size_t window = 0; window < windows_.size(); ++window) {
    embed_tokens(backend, spec_, weights_, activations_, prepare(windows_[window]));
    transfer(window, /*save=*/true);
  }
}

void Observer::carve(Workspace& workspace, const Workload& workload) {
  const int32_t context = workload.limits.max_context;
  const int32_t num_pages = ceil_div(context, page_size);
  int32_t* pages = workspace.take<int32_t>(num_pages);
  if (pages != nullptr) std::iota(pages, pages + num_pages, 0);
  batch_ = {.num_slices = 1,
            .page_size = page_size,
            .slices = workspace.take<Slice>(1),
            .tokens = workspace.take<int32_t>(context),
            .pages = pages,
            .positions = workspace.take<int32_t>(context),
            .slots = workspace.take<int32_t>(context),
            .rows = workspace.take<RowState>(1),
            .token_slices = workspace.take<int32_t>(context)};
  for (KvLayer* cache : {&cache_, &keys_alone_}) {
    *cache = {workspace.take<std::byte>(num_pages * kv_page_bytes(spec_.heads, page_size, DType::fp32)), DType::fp32,
              num_pages};
  }
  activations_ = carve_activations(workspace, spec_, DType::fp32, workload.limits);
  qkv_copy_ = workspace.take_matrix(DType::fp32, context, activations_.qkv.num_columns);
  scratch_ = workspace.take<std::byte>(backend_.scratch_bytes(workload));
}

// Windows all start at position 0, so the angles that `embed_tokens` left suit each of them.
Batch Observer::prepare(const std::vector<int32_t>& window) {
  Batch batch = batch_;
  batch.num_tokens = static_cast<int32_t>(window.size());
  const bool is_long = spec_.short_context > 0 && std::ssize(windows_.front()) > spec_.short_context;
  *batch.slices = {.num_tokens = batch.num_tokens, .long_context = is_long};
  std::ranges::copy(window, batch.tokens);
  backend_.prepare(batch);
  return batch;
}

void Observer::transfer(size_t window, bool save) {
  std::vector<std::byte>& state = states_[window];
  size_t offset = 0;
  for (const Matrix& matrix : {activations_.residual, activations_.delta, activations_.parallel_delta}) {
    if (matrix.data == nullptr) continue;
    const size_t bytes = windows_[window].size() * matrix.stride * sizeof(float);
    state.resize(std::max(state.size(), offset + bytes));
    std::memcpy(save ? &state[offset] : matrix.data, save ? matrix.data : &state[offset], bytes);
    offset += bytes;
  }
}

// Rotated keys exist only inside pages, whose order is the back end's secret. So they are stored once more, without
// their values, in pages that hold nothing else.
void Observer::watch_cache(const RopeStore& op, ObservedLayer& layer) {
  const int32_t num_values = op.heads.num_kv * op.heads.size;
  const int32_t first_value = op.qkv.num_columns - num_values;
  RopeStore copy = op;
  copy.qkv = qkv_copy_.first_rows(op.qkv.num_rows);
  copy.cache = keys_alone_;
  layer.largest_values.resize(num_values);
  for (int32_t row = 0; row < op.qkv.num_rows; ++row) {
    const auto* from = static_cast<const float*>(op.qkv.row(row));
    std::fill_n(std::copy_n(from, first_value, static_cast<float*>(copy.qkv.row(row))), num_values, 0.f);
    for (int32_t i = 0; i < num_values; ++i) {
      layer.largest_values[i] = std::max(layer.largest_values[i], std::abs(from[first_value + i]));
    }
  }
  const std::span keys(static_cast<float*>(keys_alone_.data),
                       keys_alone_.num_pages * kv_page_bytes(op.heads, page_size, DType::fp32) / sizeof(float));
  std::ranges::fill(keys, 0.f);
  backend_.rope_store(copy);
  for (const float key : keys) layer.largest_key = std::max(layer.largest_key, std::abs(key));
}

void Observer::run(ObservedLayer& layer, const Pass& pass, const std::function<void(double)>& on_window) {
  // The layout only reserves room for every layer. This one's is borrowed, so that it can be given back.
  LayerWeights& packed = weights_.layers[layer.index];
  std::vector<Buffer> borrowed;
  const auto borrow = [&](Weight& weight) {
    weight.data = borrowed.emplace_back(backend_.allocate(backend_.weight_bytes(weight))).get();
  };
  if (layer.router.num_rows() > 0) {
    borrow(packed.router);
    backend_.pack_rows(packed.router, 0, rows_of(layer.router.view()));
  }
  PerSite<std::vector<Collector>> collectors;
  for (const Site site : sites) {
    Weight& weight = packed[site].weight;
    borrow(weight);
    for (int32_t expert = 0; expert < weight.num_experts; ++expert) {
      ObservedWeight& observed = layer.weights[site][expert];
      backend_.pack_rows(weight, expert * weight.num_outputs, rows_of(observed.values.view()));
      if (pass.observe) collectors[site].emplace_back(algebra_, observed.inputs, weight.num_inputs, pass.products);
    }
  }

  LayerWatcher watcher;
  if (pass.observe) {
    watcher.before_linear = [&](Site site, const Linear& op) {
      if (op.expert_offsets == nullptr) return collectors[site][0].add(op.in, 0, op.in.num_rows);
      for (int32_t expert = 0; expert < op.weight.num_experts; ++expert) {
        collectors[site][expert].add(op.in, op.expert_offsets[expert], op.expert_offsets[expert + 1]);
      }
    };
    watcher.before_store = [&](const RopeStore& op) { watch_cache(op, layer); };
  }
  for (size_t window = 0; window < windows_.size(); ++window) {
    transfer(window, /*save=*/false);
    forward_layer(backend_, spec_, weights_, activations_, layer.index, cache_, prepare(windows_[window]), {}, watcher);
    if (pass.advance) transfer(window, /*save=*/true);
    on_window(static_cast<double>(window + 1) / static_cast<double>(windows_.size()));
  }
  for (const Site site : sites) {
    for (Collector& collector : collectors[site]) {
      if (!collector.finish())
        fail("the activations of layer {} are not finite. Check the model's weights.", layer.index);
    }
  }
}

}  // namespace tessera
