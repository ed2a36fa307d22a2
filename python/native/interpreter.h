// What the bindings share: the GIL, and the way in which text and errors reach Python.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string_view>

#include "protocol/failure.h"

namespace tessera::python {

namespace nb = nanobind;

// Python before 3.14 unwinds a daemon thread that asks for the GIL while the interpreter ends, which nanobind's own
// guard turns into an abort. This one parks the thread, as 3.14 does.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() noexcept(false) {
    struct Parking {
      bool is_unwinding = true;
      ~Parking() {
        if (!is_unwinding) return;
        for (;;) pause();
      }
    } parking;
    PyEval_RestoreThread(state_);
    parking.is_unwinding = false;
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Messages quote file names, and a token may be part of a character, so neither need be UTF-8.
inline nb::object text_of(std::string_view bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("utf-8", "backslashreplace");
}

inline nb::object error_of(std::string_view message) {
  return nb::module_::import_("tessera._errors").attr("Error")(text_of(message));
}

inline nb::object error_of(const protocol::Failure& failure) {
  if (failure.status >= 500) return error_of(failure.message);
  const auto or_none = [](std::string_view text) { return text.empty() ? nb::none() : text_of(text); };
  return nb::module_::import_("tessera._errors")
      .attr("RequestError")(text_of(failure.message), or_none(failure.param), or_none(failure.code));
}

}  // namespace tessera::python
