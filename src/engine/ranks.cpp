// All ranks go through `load_shard` together, so what one of them finds wrong becomes rank 0's one error.
#include "engine/ranks.h"

#include <algorithm>
#include <ranges>

#include "base/format.h"
#include "cpu/machine.h"
#include "cuda/cuda_collectives.h"
#include "ranks/host_collectives.h"

namespace tessera {

// In the types' own namespace, where the wire looks for them.
static void fields(auto& wire, AdapterOption& adapter) { wire(adapter.name, adapter.folder); }

// Those that bear on a shard's device, weights or runner.
static void fields(auto& wire, EngineOptions& o) {
  wire(o.device, o.dtype, o.max_context, o.max_batch, o.max_step_tokens, o.kv_tokens, o.memory_fraction, o.page_size,
       o.threads, o.cuda_graphs, o.deterministic, o.random_weights, o.quantize, o.group_size, o.kv_dtype,
       o.attention_window, o.adapters, o.tp, o.pp, o.devices, o.num_token_ids);
}

namespace {

// Every rank throws it at once, and the job goes on.
class Abandoned : public Error {
  using Error::Error;
};

struct Assignment {
  std::string folder;
  EngineOptions options;
};

void fields(auto& wire, Assignment& assignment) { wire(assignment.folder, assignment.options); }

struct Device {
  std::string kind;   // ranks that share a layer must round alike, or they would choose different experts and tokens
  std::string place;  // ranks with the same share its memory
  int64_t free_bytes = 0;
};

void fields(auto& wire, Device& device) { wire(device.kind, device.place, device.free_bytes); }

template <class Value>
std::vector<Value> all_gather(Job& job, const Value& own) {
  std::vector<Value> all;
  for (const Message& message : job.all_gather(pack(own))) all.push_back(unpack<Value>(message));
  return all;
}

// For work in which no rank waits for another.
void together(Job& job, const std::function<void()>& work) {
  std::string error;
  try {
    work();
  } catch (const Error& caught) {
    error = job.rank() == 0 ? caught.what() : format_text("{}: {}", job.describe(job.rank()), caught.what());
  }
  for (const std::string& each : all_gather(job, error)) {
    if (!each.empty()) throw Abandoned(each);
  }
}

std::unique_ptr<Backend> make_own_backend(const Job& job, EngineOptions options) {
  int32_t local_rank = 0, num_local = 0;
  for (int32_t rank = 0; rank < job.size(); ++rank) {
    if (job.machine_of(rank) != job.machine_of(job.rank())) continue;
    ++num_local;
    local_rank += rank < job.rank() ? 1 : 0;
  }
  if (!options.threads) options.threads = std::max(1, cpu::usable_cores() / num_local);
  return make_backend(options, local_rank);
}

Device describe_device(const Job& job, const Backend& backend) {
  const DeviceInfo info = backend.info();
  // A CPU's name goes on to count its threads: "CPU (avx2, 8 threads)".
  const std::string kind = info.is_gpu ? info.name : info.name.substr(0, info.name.find(',')) + ")";
  return {.kind = kind,
          .place = job.machine_of(job.rank()) + (info.is_gpu ? gpu_bus_id(backend) : ""),
          .free_bytes = info.free_bytes};
}

void check_alike(const Job& job, const World& world, const std::vector<Device>& devices) {
  const int32_t first = world.tensor_group().front();
  if (devices[world.rank].kind == devices[first].kind) return;
  fail("its device is {}, but it shares layers with {}, whose device is {}. Give --tp devices of one kind.",
       devices[world.rank].kind, job.describe(first), devices[first].kind);
}

int64_t count_sharers(const std::vector<Device>& devices, const Device& device) {
  return std::ranges::count(devices, device.place, &Device::place);
}

Peers peers_of(Job& job, const std::vector<int32_t>& group, int32_t index) {
  return {index, static_cast<int32_t>(group.size()), [&job, group](std::span<const std::byte> own) {
            Message joined;
            for (const Message& each : job.all_gather(group, {own.begin(), own.end()})) {
              joined.insert(joined.end(), each.begin(), each.end());
            }
            return joined;
          }};
}

std::unique_ptr<Collectives> connect(Job& job, const World& world, const std::vector<Device>& devices,
                                     const ModelSpec& spec, const EngineOptions& options, Backend& backend) {
  if (!backend.info().is_gpu) return make_host_collectives(job, world, backend);
  const auto is_shared = [&](const Device& device) { return count_sharers(devices, device) > 1; };
  const auto is_here = [&](int32_t rank) { return job.machine_of(rank) == job.machine_of(world.rank); };
  return make_cuda_collectives(backend,
                               {.rank = world.rank,
                                .stage = peers_of(job, world.tensor_group(), world.tensor_rank()),
                                .pipeline = peers_of(job, world.pipeline_group(), world.pipeline_rank()),
                                .shares_gpus = std::ranges::any_of(devices, is_shared),
                                .is_one_machine = std::ranges::all_of(std::views::iota(0, job.size()), is_here),
                                .is_stage_on_one_machine = std::ranges::all_of(world.tensor_group(), is_here),
                                .width = spec.width,
                                .deterministic = options.deterministic});
}

// `open` gives the whole model's files, which are left as the shard's.
void load_shard(Job& job, const std::function<EngineFiles&()>& open, const EngineOptions& options, LoadedModel& model) {
  const World world{options.tp, options.pp, job.rank()};
  EngineFiles* files = nullptr;
  together(job, [&] {
    files = &open();
    model.backend = make_own_backend(job, options);
    if (!model.backend->info().is_gpu) return;
    check_cuda_collectives();
    if (options.deterministic && options.tp > 2 && options.dtype == "fp32") {
      fail("with --tp above 2, a GPU is --deterministic only in bf16 and fp16. Use one of those.");
    }
  });
  std::vector<Device> devices = all_gather(job, describe_device(job, *model.backend));
  together(job, [&] { check_alike(job, world, devices); });
  model.collectives = connect(job, world, devices, files->model.spec, options, *model.backend);

  // Measured again, now that the collectives have taken their memory.
  together(job, [] {});
  devices = all_gather(job, describe_device(job, *model.backend));
  std::vector<int64_t> free_bytes(devices.size());
  std::ranges::transform(devices, free_bytes.begin(),
                         [&](const Device& device) { return device.free_bytes / count_sharers(devices, device); });
  MemoryPlan plan;
  together(job, [&] {
    if (world.rank > 0) return;
    plan = plan_ranks(*files, *model.backend, options, free_bytes);
    if (!plan.fits()) throw Error(plan.shortfall);
  });
  RankShare share = all_gather(job, RankShare{.context = plan.limits.max_context, .num_pages = plan.num_pages}).front();
  share.free_bytes = free_bytes[world.rank];

  together(job, [&] {
    if (world.rank > 0) plan = plan_rank(*files, *model.backend, options, world.rank, share);
    if (!plan.fits()) throw Error(plan.shortfall);
    ModelFiles& own = files->model;
    own.spec = shard_of(own.spec, world);
    if (own.checkpoint) own.checkpoint->spec = own.spec;
    model.load(own, plan, options, options.on_load_progress, options.num_token_ids);
    model.backend->stream().synchronize();
  });
}

// With paths that do not depend on the working folder, and a device that does not depend on the machine.
Assignment assignment_of(const std::filesystem::path& folder, EngineOptions options) {
  if (options.device == "auto") options.device = wants_gpu(options) ? "cuda" : "cpu";
  for (AdapterOption& adapter : options.adapters) adapter.folder = std::filesystem::absolute(adapter.folder);
  return {std::filesystem::absolute(folder), std::move(options)};
}

}  // namespace

Ranks::Ranks(const std::filesystem::path& folder, EngineFiles& files, const EngineOptions& options, LoadedModel& model)
    : job_(Job::join(options.tp * options.pp)) {
  job_.check();
  if (job_.is_taken.test_and_set()) fail("another engine of this process has the ranks. Destroy it first.");
  try {
    job_.listen(options.on_lost_rank);
    const Assignment assignment = assignment_of(folder, options);
    for (int32_t rank = 1; rank < job_.size(); ++rank) job_.send(rank, Channel::orders, pack(assignment));
    load_shard(job_, [&]() -> EngineFiles& { return files; }, assignment.options, model);
  } catch (const Abandoned&) {
    release();
    throw;
  } catch (const std::exception& error) {
    job_.fail(error.what());
    release();
    job_.check();
  }
  leader_.emplace(RankRunner{job_, model.spec.world, *model.runner, *model.collectives});
  job_.listen([&collectives = *model.collectives, tell = options.on_lost_rank](const std::string& reason) {
    collectives.abort();
    if (tell) tell(reason);
  });
}

Ranks::~Ranks() {
  leader_.reset();
  release();
}

void Ranks::release() {
  job_.listen(nullptr);
  job_.is_taken.clear();
}

void follow_unless_first(const EngineOptions& options) {
  if (options.tp * options.pp > 1 && launched_rank().value_or(0) > 0) follow();
}

void follow() {
  Job& job = Job::join({});
  while (true) {
    // Outside the `try`, so that a failure is reported before a broken device is asked to let go of anything.
    LoadedModel model;
    try {
      const auto assignment = unpack<Assignment>(job.receive(0, Channel::orders));
      const EngineOptions& options = assignment.options;
      {
        std::optional<EngineFiles> files;
        const auto open = [&]() -> EngineFiles& {
          return files.emplace(open_models(assignment.folder, options, !options.random_weights));
        };
        load_shard(job, open, options, model);
      }
      follow_steps({job, model.spec.world, *model.runner, *model.collectives});
    } catch (const Abandoned&) {  // NOLINT(bugprone-empty-catch): rank 0 reports it
    } catch (const std::exception& error) {
      job.fail(error.what());
    }
  }
}

}  // namespace tessera
