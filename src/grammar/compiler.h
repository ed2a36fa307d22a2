// Turns grammars into token constraints for one model, and remembers the recent ones.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "grammar/grammar.h"
#include "tessera/constraint.h"
#include "text/tokenizer.h"

namespace tessera::grammar {

class Constraint : public TokenConstraint {
 public:
  // A copy for a reply of at most `max_tokens`, its end token included. JSON is then closed before they run out.
  virtual std::unique_ptr<TokenConstraint> within(int32_t max_tokens) const = 0;
};

// Any number of threads may use one at once. It builds nothing until the first grammar is asked for.
class Compiler {
 public:
  // `end_tokens` are allowed exactly where the answer may end.
  Compiler(Tokenizer tokenizer, std::vector<int32_t> end_tokens);
  ~Compiler();

  // A constraint at the start of a reply, which may outlive the compiler. This can take a second, so it is not for a
  // thread that others wait on. A grammar that is wrong, too large or not enforceable is an Error that says why.
  std::unique_ptr<Constraint> compile(const Grammar& grammar) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tessera::grammar
