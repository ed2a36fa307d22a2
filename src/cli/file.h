// An open file or standard stream. It is unbuffered, and every failure is an Error that names it.
#pragma once

#include <sys/stat.h>

#include <span>
#include <string>
#include <string_view>

namespace tessera::cli {

class File {
 public:
  static File standard_input();
  static File standard_output();

  // `flags` are those of open(2).
  File(const std::string& path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::string& name() const { return name_; }
  int descriptor() const { return descriptor_; }
  bool is_terminal() const;
  struct stat status() const;

  // Waits for at least one byte; 0 at the end.
  size_t read(std::span<char> buffer) const;
  void write(std::string_view bytes) const;

  // Throws "cannot <verb> <name>: <what errno says>".
  [[noreturn]] void fail_to(std::string_view verb) const;

 private:
  // Takes a copy of the descriptor.
  File(int descriptor, std::string name);

  std::string name_;
  int descriptor_;
};

}  // namespace tessera::cli
