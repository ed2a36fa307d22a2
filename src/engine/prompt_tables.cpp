// A batch takes all its rows at once, and only running requests hold any, so a wait always ends.
#include "engine/prompt_tables.h"

#include <set>
#include <utility>

#include "base/format.h"

namespace tessera {

PromptTables::PromptTables(Backend& backend, const Matrix& rows, int32_t first_id, std::vector<int32_t> spare_ids)
    : backend_(backend),
      rows_(rows),
      first_id_(first_id),
      num_spare_(spare_ids.size()),
      free_ids_(std::move(spare_ids)) {}

std::vector<std::shared_ptr<PromptTables::Placed>> PromptTables::place(std::span<const GenerationRequest> requests) {
  std::vector<std::shared_ptr<Placed>> loans(requests.size());
  std::set<const std::vector<float>*> tables;
  size_t num_rows = 0;
  for (const GenerationRequest& request : requests) {
    const auto* table = request.prompt_table.get();
    if (table != nullptr && tables.insert(table).second) num_rows += table->size() / rows_.num_columns;
  }
  if (tables.empty()) return loans;
  if (num_rows > num_spare_) {
    fail(
        "these requests' prompt tables have {} tokens in all, but max_virtual_tokens is {}. Raise it, or submit fewer.",
        num_rows, num_spare_);
  }

  std::unique_lock lock(mutex_);
  freed_.wait(lock, [&] {
    size_t num_wanted = 0;
    for (const auto* table : tables) num_wanted += placed_.contains(table) ? 0 : table->size() / rows_.num_columns;
    return num_wanted <= free_ids_.size();
  });
  for (size_t i = 0; i < requests.size(); ++i) {
    const auto& values = requests[i].prompt_table;
    if (!values) continue;
    Placed& table = placed_[values.get()];
    if (table.num_users++ == 0) {
      const auto first = free_ids_.end() - std::ssize(*values) / rows_.num_columns;
      table.values = values;
      table.ids.assign(first, free_ids_.end());
      table.serial = ++last_serial_;
      free_ids_.erase(first, free_ids_.end());
    }
    loans[i] = {&table, [this](Placed* loan) { release(*loan); }};
  }
  return loans;
}

void PromptTables::upload(Placed& table) {
  if (std::exchange(table.is_uploaded, true)) return;
  const float* values = table.values->data();
  for (const int32_t id : table.ids) {
    backend_.upload(rows_.row(id - first_id_), values, rows_.num_columns * size_of(DType::fp32));
    values += rows_.num_columns;
  }
}

void PromptTables::release(Placed& table) {
  const std::scoped_lock lock(mutex_);
  if (--table.num_users > 0) return;
  free_ids_.insert(free_ids_.end(), table.ids.begin(), table.ids.end());
  placed_.erase(table.values.get());
  freed_.notify_all();
}

}  // namespace tessera
