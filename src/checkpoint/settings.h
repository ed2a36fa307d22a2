// Typed access to a checkpoint's JSON settings, with errors that name the file and the setting.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace tessera {

// A setting that is null reads as one that is absent. One of another type or out of range is an Error.
class Settings {
 public:
  explicit Settings(const std::filesystem::path& file);

  bool mentions(const char* key) const;  // even as null
  bool has(const char* key) const;       // as anything but null, [] or {}

  std::optional<bool> flag(const char* key) const;
  std::optional<int32_t> integer(const char* key, int32_t least, int32_t most) const;
  std::optional<double> number(const char* key, double least, double most) const;
  std::optional<std::string> text(const char* key) const;
  std::optional<Settings> section(const char* key) const;  // empty for {} too
  std::vector<int32_t> token_ids(const char* key) const;   // from a number or a list
  std::vector<std::vector<int32_t>> token_id_lists(const char* key) const;
  std::vector<std::string> texts(const char* key) const;
  std::vector<std::string> nested_texts(const char* key) const;  // from a list of lists, in order
  std::vector<int32_t> integers(const char* key, int32_t least, int32_t most) const;
  std::vector<double> numbers(const char* key, double least, double most) const;
  std::vector<std::string> keys() const;

  // Whether the setting's value equals that of the given JSON text.
  bool equals(const char* key, std::string_view json) const;
  // "key = value", with a long value cut short.
  std::string describe(const char* key) const;

  // Throws "<file> has <key> = <value>, <complaint>", or "<file> has no <key>, <complaint>".
  [[noreturn]] void refuse(const char* key, std::string_view complaint) const;

 private:
  const Json* find(const char* key) const;

  std::shared_ptr<const Json> object_;
  std::string file_;
  std::string key_prefix_;  // of a section: "rope_scaling."
};

}  // namespace tessera
