// Checks that an action throws a short Error with certain words in it.
#pragma once

#include <gtest/gtest.h>

#include <string_view>

#include "tessera/error.h"

namespace tessera {

template <class Action>
testing::AssertionResult refuses(const Action& action, std::string_view words) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    return testing::AssertionResult(message.size() < 400 && message.find(words) != std::string_view::npos) << message;
  }
  return testing::AssertionFailure() << "it was accepted";
}

}  // namespace tessera
