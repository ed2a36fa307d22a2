// The input is tried as a whole file, as a header before 16 bytes of tensors, and as an index of shards.
#include <numeric>

#include "checkpoint/safetensors.h"
#include "fuzzer.h"

using namespace tessera;

namespace {

void open_file(const fuzz::Folder& folder, std::string_view file) {
  folder.write(single_weights_file, file);
  fuzz::accepts([&] {
    const Safetensors weights(folder.path());
    // AddressSanitizer does not watch mapped files, so the bounds are checked by their contents.
    for (const auto& [name, tensor] : weights.tensors()) {
      const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
      fuzz::require(file.find(bytes) != std::string_view::npos, "a tensor lies within its file");
      if (!tensor.dtype) continue;
      const double described =
          std::accumulate(tensor.shape.begin(), tensor.shape.end(), 1.0 * size_of(*tensor.dtype),
                          [](double product, int64_t size) { return size == 0 ? 0 : product * size; });
      fuzz::require(described == bytes.size(), "a tensor has the bytes that its shape needs");
    }
  });
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const fuzz::Folder folder;
  const std::string input(fuzz::text_of(data, size));
  const uint64_t header_bytes = size;
  open_file(folder, input);
  fuzz::accepts([&] {
    for (const std::string& name : read_shard_names(folder.path() / single_weights_file)) {
      fuzz::require(("/folder" / std::filesystem::path(name)).lexically_normal().string().starts_with("/folder/"),
                    "a shard lies within its folder");
    }
  });
  open_file(folder, std::string(reinterpret_cast<const char*>(&header_bytes), 8) + input + "0123456789abcdef");
  return 0;
}
