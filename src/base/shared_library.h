// Finds the functions of a library that is loaded at run time, and stays loaded.
#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.h"

namespace tessera {

class SharedLibrary {
 public:
  // If it cannot be loaded, throws an Error with the reason and then the advice.
  SharedLibrary(const std::string& file, int flags, const std::string& advice)
      : handle_(dlopen(file.c_str(), RTLD_NOW | flags)), advice_(advice) {
    if (handle_ == nullptr) refuse();
  }

  // Converts to a pointer to any function or object.
  struct Symbol {
    void* address;

    template <class T>
    operator T*() const {
      return reinterpret_cast<T*>(address);
    }
  };

  Symbol operator[](const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) refuse();
    return {address};
  }

 private:
  [[noreturn]] void refuse() const { throw Error(std::string(dlerror()) + ". " + advice_); }

  void* handle_;
  std::string advice_;
};

}  // namespace tessera
