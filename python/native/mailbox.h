// Carries "this request has news" from the engine's threads to Python, which waits on a file descriptor.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <memory>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

#include "base/format.h"

namespace tessera::python {

// The descriptor is readable exactly while there are notices. Copies are the same mailbox.
class Mailbox {
 public:
  using Notice = std::pair<int64_t, int64_t>;  // a call, and the index of one of its requests

  Mailbox() {
    if (descriptor() < 0) fail("cannot wait for the engine: {}.", std::generic_category().message(errno));
  }

  int descriptor() const { return state_->descriptor; }

  void post(const Notice& notice) const {
    const std::scoped_lock lock(state_->mutex);
    if (state_->notices.empty()) eventfd_write(descriptor(), 1);
    state_->notices.push_back(notice);
  }

  std::vector<Notice> take() const {
    const std::scoped_lock lock(state_->mutex);
    eventfd_t count = 0;
    eventfd_read(descriptor(), &count);
    return std::exchange(state_->notices, {});
  }

 private:
  struct State {
    ~State() { close(descriptor); }

    int descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    std::mutex mutex;
    std::vector<Notice> notices;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tessera::python
