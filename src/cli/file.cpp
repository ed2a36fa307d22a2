#include "cli/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/format.h"

namespace tessera::cli {

File File::standard_input() { return {STDIN_FILENO, "standard input"}; }

File File::standard_output() { return {STDOUT_FILENO, "standard output"}; }

File::File(int descriptor, std::string name)
    : name_(std::move(name)), descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {
  if (descriptor_ < 0) fail_to("use");
}

File::File(const std::string& path, int flags) : name_(path), descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to("open");
}

File::~File() { close(descriptor_); }

bool File::is_terminal() const { return isatty(descriptor_) != 0; }

struct stat File::status() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_to("examine");
  return status;
}

size_t File::read(std::span<char> buffer) const {
  const ssize_t count = TEMP_FAILURE_RETRY(::read(descriptor_, buffer.data(), buffer.size()));
  if (count < 0) fail_to("read");
  return count;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) fail_to("write to");
    bytes.remove_prefix(count);
  }
}

void File::fail_to(std::string_view verb) const {
  fail("cannot {} {}: {}", verb, name_, std::generic_category().message(errno));
}

}  // namespace tessera::cli
