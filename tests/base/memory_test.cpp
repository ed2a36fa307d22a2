// Streams, events, buffers, tensors, the pool, the counters and the logger, on the CPU and on a GPU.
#include <atomic>
#include <future>
#include <numeric>
#include <thread>

#include "base/refuses.h"
#include "cuda/cuda_backend.h"
#include "tessera/logger.h"
#include "tessera/tensor.h"
#include "tessera/workspace.h"

#ifdef TESSERA_CUDA
#include "tessera/cuda.h"
#endif

namespace tessera {
namespace {

using Ints = std::vector<int32_t>;

Ints counting(int32_t count, int32_t first = 0) {
  Ints values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class AnyMemory : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cpu") return;
    if (!gpu_present()) GTEST_SKIP() << "no GPU";
    stream = Stream::on_gpu();
    memories.push_back(Memory::device);
  }

  Ints read(const Tensor& tensor) const {
    const Tensor copy = tensor.to(Memory::host, stream);
    return {copy.values<int32_t>().begin(), copy.values<int32_t>().end()};
  }

  Stream stream;
  std::vector<Memory> memories{Memory::host, Memory::pinned};
};

TEST_P(AnyMemory, CopiesBetweenEveryTwoKindsAndZeroes) {
  for (const int32_t count : {0, 7, 100'000}) {
    for (const Memory from : memories) {
      for (const Memory to : memories) {
        const Tensor source = Tensor::from(counting(count, 5)).to(from, stream);
        const Tensor target(DType::int32, {count + 2}, to, stream);
        EXPECT_EQ(target.memory(), to);
        EXPECT_EQ(reinterpret_cast<uintptr_t>(target.data()) % 256, 0);
        target.copy_from(Tensor::from(counting(count + 2, 1)), stream);
        target.zero(stream);
        target.slice(1, count).copy_from(source, stream);
        Ints expected = counting(count + 2, 4);
        expected.front() = expected.back() = 0;
        EXPECT_EQ(read(target), expected) << name_of(from) << " to " << name_of(to);
      }
    }
  }
}

TEST_P(AnyMemory, ResizingKeepsTheFirstElementsAndMovesOnlyToGrow) {
  for (const Memory memory : memories) {
    Tensor tensor = Tensor::from(counting(6)).to(memory, stream);
    const Tensor before = tensor.slice(0);
    tensor.resize({2, 2});
    EXPECT_EQ(tensor.size(), 4);
    EXPECT_EQ(tensor.capacity(), 6);
    tensor.resize({6});
    EXPECT_EQ(tensor.data(), before.data());
    tensor.resize({300, 100});
    EXPECT_NE(tensor.data(), before.data());
    EXPECT_EQ(tensor.memory(), memory);
    EXPECT_EQ(read(tensor.view({6})), counting(6));
    EXPECT_EQ(read(before), counting(6));

    Tensor empty(DType::int32, {0}, memory, stream);
    EXPECT_TRUE(empty.empty());
    empty.resize({3});
    empty.zero(stream);
    EXPECT_EQ(read(empty), Ints(3));
  }
}

TEST_P(AnyMemory, CountersHoldWhatIsAliveAndASliceKeepsItsBuffer) {
  for (const Memory memory : memories) {
    const auto held = [&](int64_t bytes) {
      return MemoryCounters{memory == Memory::host ? bytes : 0, memory == Memory::pinned ? bytes : 0,
                            memory == Memory::device ? bytes : 0};
    };
    Buffer first = stream.allocate(1000, memory), second = stream.allocate(1 << 20, memory);
    EXPECT_EQ(stream.counters(), held(1000 + (1 << 20)));
    Buffer slice = first.slice(10, 20);
    EXPECT_EQ(slice.get(), first.get() + 10);
    first.reset();
    second = {};
    EXPECT_EQ(stream.counters(), held(1000));
    slice.reset();
    EXPECT_EQ(stream.counters(), held(0));
    EXPECT_TRUE(refuses([&] { stream.allocate(int64_t{1} << 60, memory); }, ""));
    EXPECT_EQ(stream.counters(), held(0));
  }
}

TEST_P(AnyMemory, ThreadsShareAStreamAndBuffersOutliveIt) {
  std::vector<Buffer> kept(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(kept.size());
    for (Buffer& buffer : kept) {
      threads.emplace_back([&] {
        for (int i = 1; i <= 200; ++i) buffer = stream.allocate(i, memories.back());
      });
    }
  }
  const MemoryCounters counters = stream.counters();
  EXPECT_EQ(counters.pinned_bytes + counters.device_bytes, 800);
  stream = {};
  kept[0].resize(4000);
  EXPECT_EQ(kept[0].size_bytes(), 4000);
}

TEST_P(AnyMemory, TellsWhereAnAddressIs) {
  for (const Memory memory : memories) {
    EXPECT_EQ(stream.memory_of(stream.allocate(64, memory).get() + 8), stream.gpu() ? memory : Memory::host);
  }
}

TEST_P(AnyMemory, ThePoolKeepsWhatIsFreedUntilItIsTrimmed) {
  constexpr int64_t bytes = 100 << 20;
  Buffer buffer = stream.allocate(bytes, memories.back());
  if (!stream.gpu()) {
    stream.trim_pool();
    EXPECT_EQ(stream.pool().reserved_bytes, 0);
    return;
  }
  EXPECT_EQ(stream.pool().used_bytes, bytes);
  const int64_t reserved = stream.pool().reserved_bytes;
  buffer.reset();
  buffer = stream.allocate(bytes, Memory::device);
  stream.trim_pool();
  EXPECT_EQ(stream.pool().reserved_bytes, reserved);
  buffer.reset();
  stream.synchronize();
  EXPECT_EQ(stream.pool().free_bytes(), reserved);
  stream.trim_pool(bytes / 2);
  EXPECT_GE(stream.pool().reserved_bytes, bytes / 2);
  stream.trim_pool();
  EXPECT_EQ(stream.pool().reserved_bytes, 0);
}

INSTANTIATE_TEST_SUITE_P(Devices, AnyMemory, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return info.param; });

TEST(Tensor, HoldsFloatsIntegersBoolsAndPointers) {
  const auto holds = []<class T>(const std::vector<T>& values, const std::string& text) {
    const Tensor tensor = Tensor::from(values);
    EXPECT_EQ(tensor.size_bytes(), values.size() * sizeof(T));
    EXPECT_TRUE(std::ranges::equal(tensor.template values<const T>(), values));
    EXPECT_EQ(to_string(tensor), text);
  };
  holds(std::vector{1.5f, -2.f}, "fp32 [2] in host memory: 1.5 -2");
  holds(std::vector<int8_t>{-128}, "int8 [1] in host memory: -128");
  holds(std::vector<uint8_t>{255}, "uint8 [1] in host memory: 255");
  holds(counting(17), "int32 [17] in host memory: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 ...");
  holds(std::vector{~0u}, "uint32 [1] in host memory: 4294967295");
  holds(std::vector{-(int64_t{1} << 40)}, "int64 [1] in host memory: -1099511627776");
  holds(std::vector{~uint64_t{0}}, "uint64 [1] in host memory: 18446744073709551615");
  holds(std::vector{true, false}, "bool [2] in host memory: 1 0");
  holds(std::vector<float*>{nullptr}, "pointer [1] in host memory: 0x0");
  uint16_t one = 0x3c00;
  EXPECT_EQ(to_string(Tensor(Buffer::wrap(&one, 2), DType::fp16, {})), "fp16 [] in host memory: 1");
  EXPECT_TRUE(refuses([&] { convert(&one, DType::boolean, &one, DType::fp16, 1); }, "cannot convert bool"));
}

TEST(Tensor, SlicesAndViewsShareTheCallersMemory) {
  Ints values = counting(24);
  Tensor tensor = Tensor::wrap(values.data(), {4, 3, 2});
  EXPECT_EQ(tensor.slice(1, 2).shape(), (Shape{2, 3, 2}));
  EXPECT_EQ(tensor.slice(1, 2).data(), &values[6]);
  EXPECT_EQ(tensor.slice(3).size(), 6);
  EXPECT_TRUE(tensor.slice(4).empty());
  EXPECT_EQ(tensor[2][1][1].shape(), Shape{});
  tensor[2][1][1].values<int32_t>()[0] = -1;
  EXPECT_EQ(values[15], -1);
  EXPECT_EQ(tensor.unsqueeze(3).shape(), (Shape{4, 3, 2, 1}));
  EXPECT_EQ(tensor.unsqueeze(1).squeeze(1).shape(), tensor.shape());
  Tensor view = tensor.view({5});
  view.resize({2, 12});
  tensor.reshape({6, 4});
  EXPECT_EQ(view.shape(), (Shape{2, 12}));
  EXPECT_EQ(tensor[5].data(), &values[20]);
}

TEST(Tensor, KeepsTheOwnerOfWrappedMemory) {
  auto owner = std::make_shared<Ints>(counting(4));
  const std::weak_ptr<Ints> watcher = owner;
  Tensor last = Tensor(Buffer::wrap(owner->data(), 16, Memory::host, owner), DType::int32, {4})[3];
  owner.reset();
  EXPECT_EQ(*last.data<int32_t>(), 3);
  EXPECT_FALSE(watcher.expired());
  last = {};
  EXPECT_TRUE(watcher.expired());
}

TEST(Tensor, OffsetsDoNotWrapAt32Bits) {
  const Tensor tensor(DType::uint8, {5, 1 << 30});
  EXPECT_EQ(tensor[4].buffer().get() - tensor.buffer().get(), int64_t{1} << 32);
}

TEST(Tensor, RefusesEachMisuseByName) {
  Ints values = counting(6);
  Tensor tensor = Tensor::wrap(values.data(), {2, 3});
  const Tensor on_device = Tensor::wrap(values.data(), {6}, Memory::device);
  constexpr int64_t huge = std::numeric_limits<int64_t>::max();
  const std::pair<std::function<void()>, const char*> misuses[] = {
      {[] { Tensor(DType::fp32, {2, -1}); }, "[2, -1] has a negative"},
      {[] { Tensor(DType::fp32, {0, huge}); }, "too large"},
      {[] { Tensor(DType::fp32, {1}, Memory::device); }, "device memory needs a GPU's stream"},
      {[] { Tensor::wrap<float>(nullptr, {1}); }, "is null"},
      {[&] { Tensor(tensor.buffer().slice(1, 8), DType::int32, {1}); }, "multiple of 4"},
      {[&] { tensor.buffer().slice(huge, huge); }, "does not lie within"},
      {[&] { tensor.slice(1, 2); }, "do not lie within the shape [2, 3]"},
      {[&] { tensor.slice(3); }, "do not lie within"},
      {[&] { tensor[-1]; }, "do not lie within"},
      {[&] { tensor[0][0][0]; }, "the shape []"},
      {[&] { tensor.view({7}); }, "takes 28 bytes"},
      {[&] { tensor[0].view({4}); }, "has only 12"},
      {[&] { tensor.reshape({5}); }, "Use resize()"},
      {[&] { tensor.resize({7}); }, "cannot grow"},
      {[&] { tensor.squeeze(0); }, "no dimension of 1"},
      {[&] { tensor.unsqueeze(3); }, "no place 3"},
      {[&] { tensor.values<float>(); }, "holds int32, but is read as fp32"},
      {[&] { tensor.copy_from(tensor[0]); }, "numbers of elements"},
      {[&] { tensor.view({4}).copy_from(tensor.view({6}).slice(2)); }, "overlap"},
      {[&] { on_device.values<int32_t>(); }, "cannot read device memory"},
      {[&] { on_device.zero(); }, "GPU's stream"},
      {[&] { on_device.to(Memory::host); }, "GPU's stream"},
      {[] { Stream().allocate(-1); }, "negative"},
      {[&] { convert(values.data(), DType::int32, values.data(), DType::int32, -1); }, "negative"},
      {[] { Stream::on_gpu(1000); }, ""},
  };
  for (const auto& [misuse, words] : misuses) EXPECT_TRUE(refuses(misuse, words)) << words;
  EXPECT_EQ(values, counting(6));
  EXPECT_EQ(tensor.shape(), (Shape{2, 3}));
}

TEST(Workspace, TakesTheCallersAlignment) {
  const Buffer memory = Stream().allocate(1024);
  for (const int64_t alignment : {4, 16, 256}) {
    Workspace measured(nullptr, alignment), carved(memory.get(), alignment);
    for (const int count : {1, 0, 5, 3}) {
      const int64_t offset = measured.used_bytes();
      EXPECT_EQ(offset % alignment, 0);
      EXPECT_EQ(measured.take<float>(count), nullptr);
      EXPECT_EQ(static_cast<void*>(carved.take<float>(count)), count > 0 ? memory.get() + offset : nullptr);
    }
    EXPECT_EQ(carved.used_bytes(), measured.used_bytes());
    EXPECT_EQ(carved.used_bytes(), alignment == 4 ? 36 : alignment == 16 ? 64 : 768);
  }
  EXPECT_TRUE(refuses([] { Workspace(nullptr, 48); }, "power of two"));
  EXPECT_TRUE(refuses([&] { Workspace(memory.get() + 64).used_bytes(); }, "multiple of its alignment"));
  EXPECT_TRUE(refuses([] { Workspace(nullptr, 4).take<double>(1); }, "need 8"));
  EXPECT_TRUE(refuses([] { Workspace().take<float>(-1); }, "-1 elements"));
  EXPECT_TRUE(refuses([] { Workspace().take<float>(int64_t{1} << 62); }, "cannot hold"));
}

TEST(Logger, PassesOnWhatReachesItsLevelAndSurvivesItsWriter) {
  std::string seen;
  Logger logger{LogLevel::info, [&](LogLevel level, std::string_view text) {
                  seen += std::string(name_of(level)) + " " + std::string(text) + ";";
                  throw std::runtime_error("the disk is full");
                }};
  for (const LogLevel level : {LogLevel::debug, LogLevel::info, LogLevel::error}) logger.log(level, "x");
  logger.level = LogLevel::off;
  logger.log(LogLevel::error, "x");
  EXPECT_EQ(seen, "info x;error x;");
}

TEST(Logger, ByDefaultWritesOneLineForEachWarning) {
  testing::internal::CaptureStderr();
  Logger().log(LogLevel::info, "quiet");
  Logger().log(LogLevel::warning, "a\nerror: b\x1b");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "warning: a\\nerror: b\\x1b\n");
}

TEST(Stream, OnTheCpuEveryEventIsReached) {
  const Stream stream;
  StreamEvent event;
  stream.record(event);
  stream.wait(event);
  EXPECT_TRUE(event.is_reached());
  EXPECT_EQ(stream.gpu(), std::nullopt);
}

#ifdef TESSERA_CUDA
TEST(CudaHeader, AnEventOrdersTheCallersStreamBeforeOurs) {
  EXPECT_TRUE(refuses([] { native_handle(Stream()); }, "no CUDA handle"));
  static_assert(dtype_of<__half> == DType::fp16);
  if (!gpu_present()) GTEST_SKIP() << "no GPU";
  const Stream ours = Stream::on_gpu(0, -1);
  int priority = 0;
  ASSERT_EQ(cudaStreamGetPriority(native_handle(ours), &priority), cudaSuccess);
  EXPECT_EQ(priority, -1);
  cudaStream_t raw_stream = nullptr;
  cudaEvent_t raw_event = nullptr;
  ASSERT_EQ(cudaStreamCreate(&raw_stream), cudaSuccess);
  ASSERT_EQ(cudaEventCreate(&raw_event), cudaSuccess);
  {
    const Stream theirs = wrap_stream(raw_stream, 0);
    StreamEvent written = wrap_event(raw_event), copied;
    const Tensor source = Tensor::from(counting(9)).to(Memory::pinned, ours);
    const Tensor target(DType::int32, {9}, Memory::pinned, ours), between(DType::int32, {9}, Memory::device, theirs);
    ours.synchronize();

    std::promise<void> gate;
    const auto hold = [](void* opened) { static_cast<std::promise<void>*>(opened)->get_future().wait(); };
    ASSERT_EQ(cudaLaunchHostFunc(raw_stream, hold, &gate), cudaSuccess);
    between.copy_from(source, theirs);
    theirs.record(written);
    ours.wait(written);
    target.copy_from(between, ours);
    ours.record(copied);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_FALSE(copied.is_reached());
    gate.set_value();
    copied.synchronize();
    EXPECT_TRUE(written.is_reached());
    EXPECT_TRUE(std::ranges::equal(target.values<int32_t>(), counting(9)));
    EXPECT_EQ(native_handle(theirs), raw_stream);
    EXPECT_EQ(native_handle(written), raw_event);
  }
  // Both were only borrowed.
  EXPECT_EQ(cudaEventRecord(raw_event, raw_stream), cudaSuccess);
  wrap_event(raw_event, Ownership::take).synchronize();
  wrap_stream(raw_stream, 0, Ownership::take).synchronize();
}
#endif

}  // namespace
}  // namespace tessera
