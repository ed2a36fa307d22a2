// The server on a device that a test controls: `faulty_server MODEL MAX_BATCH MAX_QUEUE DRAIN_SECONDS`.
// It loads after the first line of standard input. Each further line is a number of steps that may finish, or `break`.
#include <cstdio>
#include <iostream>
#include <string>
#include <thread>

#include "engine/engine.h"
#include "protocol/responder.h"
#include "runner/fake_gpu.h"
#include "server/server.h"

namespace tessera {
namespace {

class GatedGpu : public FakeGpu {
 public:
  std::atomic<int64_t> num_steps_allowed = 0;
  std::atomic<bool> gated = false;

  void wait(int marker) override {
    if (gated) {
      while (num_steps_allowed == 0 && !broken) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      --num_steps_allowed;
    }
    FakeGpu::wait(marker);
  }
};

void obey(GatedGpu& gpu) {
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "break") {
      gpu.broken = true;
    } else {
      gpu.num_steps_allowed += std::stoll(line);
    }
  }
}

[[noreturn]] void serve(const std::vector<std::string>& arguments) {
  std::optional<Engine> engine;
  std::optional<protocol::Responder> responder;
  const auto load = [&] {
    std::string line;
    std::getline(std::cin, line);
    auto backend = std::make_unique<GatedGpu>();
    GatedGpu& gpu = *backend;
    const EngineOptions options{.max_batch = std::stoi(arguments.at(1)), .max_step_tokens = 32};
    engine.emplace(arguments.at(0), options, std::move(backend));
    gpu.gated = true;
    std::thread([&gpu] { obey(gpu); }).detach();
    responder.emplace(*engine, protocol::Prompter(arguments.at(0)), read_generation_config(arguments.at(0)));
    return server::Model{*engine, *responder};
  };
  const server::Options options{.http = {.port = 0},
                                .model_name = "tiny",
                                .max_queue = std::stoi(arguments.at(2)),
                                .drain_timeout = std::chrono::seconds(std::stoi(arguments.at(3))),
                                .stall_timeout = std::chrono::milliseconds(500)};
  server::serve(options, load, [](std::string_view line) { std::fputs((std::string(line) + '\n').c_str(), stderr); });
}

}  // namespace
}  // namespace tessera

int main(int argc, char** argv) {
  try {
    tessera::serve({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}
