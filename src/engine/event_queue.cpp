// One lock and one wake-up serve all of a step's events.
#include <iterator>
#include <utility>

#include "tessera/events.h"

namespace tessera {

std::vector<Event> EventQueue::poll() {
  const std::lock_guard lock(mutex_);
  return take();
}

std::vector<Event> EventQueue::wait() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return ready(); });
  return take();
}

void EventQueue::wake() {
  {
    const std::lock_guard lock(mutex_);
    woken_ = true;
  }
  changed_.notify_one();
}

void EventQueue::push(std::vector<Event>& events) {
  bool became_ready = false;
  {
    const std::lock_guard lock(mutex_);
    became_ready = events_.empty() && !events.empty();
    events_.insert(events_.end(), std::make_move_iterator(events.begin()), std::make_move_iterator(events.end()));
  }
  events.clear();
  changed_.notify_one();
  if (became_ready && on_ready_) on_ready_();
}

std::vector<Event> EventQueue::take() {
  woken_ = false;
  return std::exchange(events_, {});
}

}  // namespace tessera
