// Lends the spare rows of the device's table of virtual tokens to the prompt tables of running requests.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "ops/backend.h"
#include "tessera/request.h"

namespace tessera {

// Any thread may call. It must outlive what it lends.
class PromptTables {
 public:
  struct Placed {
    std::shared_ptr<const std::vector<float>> values;
    std::vector<int32_t> ids;  // one for each of its rows
    uint64_t serial = 0;       // tells it from the tables that had those ids before
    int32_t num_users = 0;
    bool is_uploaded = false;  // the step thread's
  };

  // Row 0 of `rows` is the token `first_id`. `spare_ids` are those that no adapter has.
  PromptTables(Backend& backend, const Matrix& rows, int32_t first_id, std::vector<int32_t> spare_ids);

  // For each request, its table's rows, which are held while the pointer lives; null if it has no table. Waits until
  // all of them fit at once, and throws an Error if they never can.
  std::vector<std::shared_ptr<Placed>> place(std::span<const GenerationRequest> requests);

  // For the step thread, before it plans a request that has the table.
  void upload(Placed& table);

 private:
  void release(Placed& table);

  Backend& backend_;
  const Matrix rows_;
  const int32_t first_id_;
  const size_t num_spare_;

  std::mutex mutex_;
  std::condition_variable freed_;
  std::vector<int32_t> free_ids_;
  std::map<const std::vector<float>*, Placed> placed_;
  uint64_t last_serial_ = 0;
};

}  // namespace tessera
