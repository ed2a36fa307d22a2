// Turns values into a message and back. Every rank runs the same build, so plain data travels as its bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace tessera {

using Message = std::vector<std::byte>;

// A value is plain data, a vector or string of values, or a type for which `fields(wire, value)` calls `wire` with its
// members. That one list serves both directions.
template <class Wire>
class WireFormat {
 public:
  template <class... Values>
  void operator()(Values&... values) {
    (one(values), ...);
  }

 private:
  friend Wire;
  WireFormat() = default;

  template <class Value>
  void one(Value& value) {
    auto& wire = static_cast<Wire&>(*this);
    if constexpr (std::is_trivially_copyable_v<Value>) {
      wire.bytes(&value, sizeof value);
    } else if constexpr (requires { value.resize(0); }) {
      size_t size = value.size();
      one(size);
      if (size != value.size()) value.resize(size);
      if constexpr (std::is_trivially_copyable_v<typename Value::value_type>) {
        if (size > 0) wire.bytes(value.data(), size * sizeof value[0]);
      } else {
        for (auto& element : value) one(element);
      }
    } else {
      fields(wire, value);
    }
  }
};

class WireWriter : public WireFormat<WireWriter> {
 public:
  Message message;

  void bytes(const void* from, size_t size) {
    message.resize(message.size() + size);
    std::memcpy(&message[message.size() - size], from, size);
  }
};

class WireReader : public WireFormat<WireReader> {
 public:
  explicit WireReader(std::span<const std::byte> message) : rest_(message) {}

  void bytes(void* to, size_t size) {
    if (size > rest_.size()) throw Error("a rank's message is too short. Run the same build of Tessera as every rank.");
    std::memcpy(to, rest_.data(), size);
    rest_ = rest_.subspan(size);
  }

 private:
  std::span<const std::byte> rest_;
};

template <class... Values>
Message pack(const Values&... values) {
  WireWriter writer;
  writer(const_cast<Values&>(values)...);  // which it only reads
  return std::move(writer.message);
}

template <class Value>
Value unpack(std::span<const std::byte> message) {
  Value value{};
  WireReader{message}(value);
  return value;
}

}  // namespace tessera
