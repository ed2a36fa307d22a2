// The one exception type for everything a user can cause or mend.
#pragma once

#include <stdexcept>

namespace tessera {

// Its message names the cause and the way out, and is shown to the user as it is.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tessera
