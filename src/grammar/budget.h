// Bounds the work that writing one grammar may take, however its input is built.
#pragma once

#include <cstddef>

#include "base/error.h"

namespace tessera::grammar {

class Budget {
 public:
  // A step is about as much work as comparing two short strings.
  void spend(size_t num_steps) {
    if (num_steps > num_steps_left_) throw Error("it takes too much work to compile. Simplify it.");
    num_steps_left_ -= num_steps;
  }

 private:
  size_t num_steps_left_ = 100'000'000;
};

}  // namespace tessera::grammar
