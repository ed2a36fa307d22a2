#include "cli/loading.h"

#include <cstdlib>
#include <thread>

#include "base/format.h"
#include "cli/console.h"
#include "engine/loading.h"
#include "text/chat_template.h"

namespace tessera::cli {

EngineOptions on_console(EngineOptions options) {
  options.logger.level = LogLevel::info;
  options.on_load_progress = [bar = std::make_shared<ProgressBar>()](std::string_view what, int64_t done_bytes,
                                                                     int64_t total_bytes) {
    bar->update(what == "weights" ? "Loading weights" : format_text("Downloading {}", what), done_bytes, total_bytes);
  };
  // Open requests fail at once, and a command then ends by itself, unless it is waiting for input or for a device.
  options.on_lost_rank = [](const std::string& reason) {
    std::thread([reason] {
      std::this_thread::sleep_for(std::chrono::seconds(3));
      print_error(reason);
      std::_Exit(EXIT_FAILURE);
    }).detach();
  };
  return options;
}

std::filesystem::path fetch_model(std::string_view name, const ModelParts& parts) {
  return loading::fetch(name, parts, on_console({}));
}

MemoryPlan plan_for(const std::filesystem::path& folder, const EngineOptions& options) {
  return loading::plan(folder, on_console(options));
}

void check_chat_template(const std::filesystem::path& folder, const std::optional<std::filesystem::path>& file) {
  if (file) ChatTemplate::load(folder, file);
}

std::filesystem::path fetch_weights(std::string_view name, const std::filesystem::path& folder,
                                    const EngineOptions& options) {
  return loading::fetch_weights(name, folder, on_console(options));
}

std::unique_ptr<Engine> load_engine(const std::filesystem::path& folder, const EngineOptions& options) {
  return loading::load_engine(folder, on_console(options));
}

}  // namespace tessera::cli
