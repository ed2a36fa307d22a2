#include "ranks/host_collectives.h"

#include <algorithm>

namespace tessera {
namespace {

// Up to this, an exchange costs more in latency than in bytes.
constexpr int64_t max_one_shot_elements = 8192;

// All of the CPU's activations are fp32.
std::span<float> elements_of(const Matrix& matrix) {
  return {static_cast<float*>(matrix.data), static_cast<size_t>(num_spanned(matrix))};
}

class HostCollectives final : public Collectives {
 public:
  HostCollectives(Job& job, const World& world, Backend& backend)
      : job_(job), world_(world), group_(world.tensor_group()), backend_(backend) {}

  void localize(const LocalTokens& op) override {
    std::transform(op.tokens, op.tokens + op.num_tokens, op.out, [&](int32_t token) { return op.row_of(token); });
  }

  // In one shot every rank sums everything. In two, each sums a part and sends that back, which moves fewer bytes.
  void all_reduce(const Matrix& matrix) override {
    const std::span<float> all = elements_of(matrix);
    const bool one_shot = world_.tp == 2 || std::ssize(all) <= max_one_shot_elements;
    const auto part = [&](int64_t index) {
      const size_t first = all.size() * index / world_.tp;
      return one_shot ? all : all.subspan(first, all.size() * (index + 1) / world_.tp - first);
    };
    const std::span<float> own = part(world_.tensor_rank());
    terms_.resize(std::max(terms_.size(), world_.tp * own.size()));
    const auto term = [&](int64_t index) { return std::span(terms_).subspan(index * own.size(), own.size()); };

    exchange(part, term);
    std::ranges::copy(own, term(world_.tensor_rank()).begin());
    std::ranges::copy(term(0), own.begin());
    for (int32_t index = 1; index < world_.tp; ++index)
      std::ranges::transform(own, term(index), own.begin(), std::plus());
    if (!one_shot) exchange([&](int64_t) { return own; }, part);
  }

  void reduce_add_norm(const AddNorm& op) override {
    all_reduce(op.delta);
    backend_.add_norm(op);
  }

  void gather(const GatherColumns& op) override {
    const std::span<float> own = elements_of(op.part);
    const auto part = [&](int64_t index) {
      if (index == world_.tensor_rank()) return own;
      return std::span(reinterpret_cast<float*>(op.scratch) + index * own.size(), own.size());
    };
    exchange([&](int64_t) { return own; }, part);
    for (int32_t index = 0; index < world_.tp; ++index) {
      const int32_t first = index * op.part.num_columns;
      for (int64_t row = 0; row < op.part.num_rows; ++row) {
        std::copy_n(&part(index)[row * op.part.stride], std::min(op.part.num_columns, op.whole.num_columns - first),
                    static_cast<float*>(op.whole.row(row)) + first);
      }
    }
  }

  void send(const Matrix& matrix) override {
    const Transfer transfer{world_.rank + world_.tp, std::as_writable_bytes(elements_of(matrix))};
    job_.exchange({&transfer, 1}, {});
  }

  void receive(const Matrix& matrix) override {
    const Transfer transfer{world_.rank - world_.tp, std::as_writable_bytes(elements_of(matrix))};
    job_.exchange({}, {&transfer, 1});
  }

  // The job's waits end by themselves, and throw.
  void check() override {}
  void abort() override {}

 private:
  // With each other rank of the stage, by its index there.
  void exchange(const auto& outgoing, const auto& incoming) {
    sends_.clear();
    receives_.clear();
    for (int32_t index = 0; index < world_.tp; ++index) {
      if (index == world_.tensor_rank()) continue;
      sends_.push_back({group_[index], std::as_writable_bytes(outgoing(index))});
      receives_.push_back({group_[index], std::as_writable_bytes(incoming(index))});
    }
    job_.exchange(sends_, receives_);
  }

  Job& job_;
  World world_;
  std::vector<int32_t> group_;
  Backend& backend_;
  std::vector<float> terms_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
};

}  // namespace

std::unique_ptr<Collectives> make_host_collectives(Job& job, const World& world, Backend& backend) {
  return std::make_unique<HostCollectives>(job, world, backend);
}

}  // namespace tessera
