// What the user says about the hub: a model's id, and huggingface_hub's environment variables.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tessera {

// Both are safe to use in a path.
struct ModelId {
  std::string repository;  // org/name
  std::string revision;
};

ModelId parse_model_id(std::string_view text);

struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;  // with no slash at its end
  std::string token;     // optional
  std::string ca_file;   // optional
  bool offline = false;
  long lookup_timeout_s = 0;
  long download_timeout_s = 0;
};

HubSettings read_hub_settings();

// Letters, digits, '-', '_' and '.', beginning with no '.' or '-': what the hub allows in a name.
bool is_plain_name(std::string_view name);

bool is_commit(std::string_view revision);

}  // namespace tessera
