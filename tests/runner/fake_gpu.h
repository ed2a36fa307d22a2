// The CPU back end with a GPU's habits, so that padding, graphs and running ahead are tested on any machine: work runs
// only when it is waited for, a graph replays the arguments that it first saw, and fresh memory is full of NaNs.
#pragma once

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "base/error.h"
#include "cpu/cpu_backend.h"

namespace tessera {

class FakeGpu : public Backend {
 public:
  static constexpr int64_t scratch_of_its_own_bytes = 1 << 20;

  int64_t free_bytes = int64_t{1} << 30;
  bool is_gpu = true;
  std::atomic<bool> broken = false;
  // Read these while the step thread is idle.
  int64_t allocated_bytes = 0;
  int64_t num_uploads = 0;
  int64_t last_upload_bytes = 0;
  int64_t num_replays = 0;
  int64_t num_enqueued() const { return num_done_ + std::ssize(queue_); }  // operations and copies

  DeviceInfo info() const override { return {"a fake GPU", is_gpu, free_bytes}; }
  const Stream& stream() const override { return cpu_->stream(); }
  DType activation_dtype(DType weight_dtype) const override { return cpu_->activation_dtype(weight_dtype); }
  int64_t scratch_bytes(const Workload& workload) const override {
    return cpu_->scratch_bytes(workload) + scratch_of_its_own_bytes;
  }
  void configure(const Workload& workload, void* scratch) override { cpu_->configure(workload, scratch); }

  Buffer allocate(int64_t bytes) override {
    allocated_bytes += bytes;
    Buffer buffer = cpu_->allocate(bytes);
    std::memset(buffer.get(), 0xff, bytes);
    return buffer;
  }
  Buffer allocate_staging(int64_t bytes) override {
    Buffer buffer = cpu_->allocate_staging(bytes);
    std::memset(buffer.get(), 0xff, bytes);
    staging_[buffer.get()] = bytes;
    return buffer;
  }

  int64_t weight_bytes(const Weight& weight) const override { return cpu_->weight_bytes(weight); }
  void pack_rows(const Weight& weight, int32_t first_row, const HostRows& rows) override {
    cpu_->pack_rows(weight, first_row, rows);
  }
  void pack_codes(const Weight& weight, int32_t first_row, const HostCodes& codes) override {
    cpu_->pack_codes(weight, first_row, codes);
  }
  void randomize(const Weight& weight, uint64_t seed, float deviation) override {
    cpu_->randomize(weight, seed, deviation);
  }

  void upload(void* to, const void* from_host, int64_t bytes) override {
    ++num_uploads;
    last_upload_bytes = bytes;
    transfer(to, from_host, bytes, from_host);
  }
  void download(void* to_host, const void* from, int64_t bytes) override { transfer(to_host, from, bytes, to_host); }
  void copy(void* to, const void* from, int64_t bytes) override {
    queue_.emplace_back([=] { std::memcpy(to, from, bytes); });
  }

  void mark(int marker) override { marks_[marker] = num_done_ + std::ssize(queue_); }
  void wait(int marker) override {
    if (broken) throw Error("the fake GPU fell off the bus");
    run_until(marks_[marker]);
  }

  void run_graph(const GraphKey& key, const std::function<void()>& enqueue) override {
    const auto [graph, is_new] = graphs_.try_emplace(key);
    if (is_new) {
      std::swap(queue_, graph->second);
      enqueue();
      std::swap(queue_, graph->second);
    } else {
      ++num_replays;
    }
    queue_.insert(queue_.end(), graph->second.begin(), graph->second.end());
  }

  void prepare(const Batch& batch) override { later(&Backend::prepare, batch); }
  void embed(const Embed& op) override { later(&Backend::embed, op); }
  void add_norm(const AddNorm& op) override { later(&Backend::add_norm, op); }
  void linear(const Linear& op) override { later(&Backend::linear, op); }
  void rope_angles(const RopeAngles& op) override { later(&Backend::rope_angles, op); }
  void rope_store(const RopeStore& op) override { later(&Backend::rope_store, op); }
  void attention(const Attention& op) override { later(&Backend::attention, op); }
  void route(const Route& op) override { later(&Backend::route, op); }
  void combine(const Combine& op) override { later(&Backend::combine, op); }
  void adapt(const Adapt& op) override { later(&Backend::adapt, op); }
  void copy_pages(const CopyPages& op) override { later(&Backend::copy_pages, op); }
  void edit_logits(const EditLogits& op) override { later(&Backend::edit_logits, op); }
  void find_candidates(const FindCandidates& op) override { later(&Backend::find_candidates, op); }
  void sample(const Sample& op) override { later(&Backend::sample, op); }
  void score(const Score& op) override { later(&Backend::score, op); }

 private:
  using Work = std::deque<std::function<void()>>;

  template <class Owner, class Op>
  void later(void (Owner::*method)(const Op&), const Op& op) {
    queue_.emplace_back([this, method, op] { (*cpu_.*method)(op); });
  }

  void transfer(void* to, const void* from, int64_t bytes, const void* host) {
    copy(to, from, bytes);
    const auto block = staging_.find(host);
    if (block == staging_.end()) {
      run_until(num_done_ + std::ssize(queue_));
    } else if (bytes > block->second) {
      throw Error("a copy overruns its staging block");
    }
  }

  void run_until(int64_t count) {
    for (; num_done_ < count; ++num_done_) {
      queue_.front()();
      queue_.pop_front();
    }
  }

  std::unique_ptr<Backend> cpu_ = make_cpu_backend(1);
  std::map<const void*, int64_t> staging_;
  Work queue_;
  int64_t num_done_ = 0;
  int64_t marks_[num_markers] = {};
  std::map<GraphKey, Work> graphs_;
};

}  // namespace tessera
