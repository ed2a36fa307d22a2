// Hands the vocabulary and each grammar's EBNF to xgrammar, and wraps its matcher.
#include "grammar/compiler.h"

#include <xgrammar/compiler.h>
#include <xgrammar/matcher.h>

#include <algorithm>
#include <ctime>
#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <utility>

#include "base/format.h"
#include "grammar/closer.h"
#include "grammar/ebnf.h"
#include "grammar/utf8_guard.h"

namespace tessera::grammar {
namespace {

constexpr size_t max_grammar_bytes = 1'000'000;
constexpr size_t max_cached_grammars = 64;

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

// Grammars are followed on threads that all replies share, and a very ambiguous one is slow. A request has some
// processor time in hand, and each token earns some back.
class Allowance {
 public:
  // The choices of a request share what a step earns, down to a floor that ordinary masks stay under.
  void earn(int64_t num_sharers) { change_by(std::max(0.05 / static_cast<double>(num_sharers), 0.005)); }

  template <class Work>
  bool spend_on(Work work) {
    change_by(0);
    const double start = thread_seconds();
    const bool result = work();
    change_by(start - thread_seconds());
    return result;
  }

 private:
  static constexpr double max_seconds = 2;

  void change_by(double seconds) {
    const std::scoped_lock lock(mutex_);
    seconds_ = std::min(seconds_ + seconds, max_seconds);
    if (seconds_ < 0) fail("the grammar is too slow to follow: too many of its alternatives are open at once.");
  }

  std::mutex mutex_;
  double seconds_ = max_seconds;
};

struct Compiled {
  xgrammar::CompiledGrammar grammar;
  std::shared_ptr<const Closer> closer;  // at the start; null unless the reply is JSON
};

class Matcher final : public Constraint {
 public:
  Matcher(xgrammar::GrammarMatcher matcher, std::shared_ptr<const Utf8Guard> guard, const Closer* closer)
      : matcher_(std::move(matcher)), guard_(std::move(guard)) {
    if (closer != nullptr) closer_.emplace(*closer);
  }

  std::unique_ptr<TokenConstraint> clone() const override { return within(max_tokens_); }

  std::unique_ptr<TokenConstraint> within(int32_t max_tokens) const override {
    auto copy = std::make_unique<Matcher>(matcher_.Fork(), guard_, closer_ ? &*closer_ : nullptr);
    copy->states_ = states_;
    copy->max_tokens_ = max_tokens;
    copy->allowance_ = allowance_;
    return copy;
  }

  void fill_mask(std::span<uint32_t> mask) override {
    const std::span<const uint32_t> unbroken = guard_->mask(states_.back());
    int64_t num_words = std::ssize(unbroken);
    words_.resize(num_words);
    DLTensor tensor{.data = words_.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &num_words};
    allowance_->earn(std::max<int64_t>(allowance_.use_count() - 1, 1));  // less the one that they were cloned from
    const bool can_go_on = allowance_->spend_on([&] {
      matcher_.FillNextTokenBitmask(&tensor);
      for (size_t i = 0; i < mask.size(); ++i) mask[i] = i < unbroken.size() ? words_[i] & unbroken[i] : 0;
      if (closer_) closer_->narrow(mask, max_tokens_ - (std::ssize(states_) - 1));
      return std::ranges::any_of(mask, [](uint32_t word) { return word != 0; });
    });
    if (!can_go_on) fail("no token of this model can continue the grammar. Check that its rules can be completed.");
  }

  bool accept(int32_t token) override {
    const Utf8Guard::State next = guard_->after(states_.back(), token);
    if (next == Utf8Guard::broken || !allowance_->spend_on([&] { return matcher_.AcceptToken(token); })) return false;
    states_.push_back(next);
    if (closer_) closer_->accept(token);
    return true;
  }

  void rollback(int32_t num_tokens) override {
    matcher_.Rollback(num_tokens);
    states_.resize(states_.size() - num_tokens);
    if (closer_) closer_->rollback(num_tokens);
  }

  bool is_finished() const override { return matcher_.IsTerminated(); }

 private:
  xgrammar::GrammarMatcher matcher_;
  std::shared_ptr<const Utf8Guard> guard_;
  std::vector<Utf8Guard::State> states_{Utf8Guard::whole};  // at the start, and after each token
  std::optional<Closer> closer_;
  int32_t max_tokens_ = INT32_MAX;
  std::vector<uint32_t> words_;
  std::shared_ptr<Allowance> allowance_ = std::make_shared<Allowance>();
};

// Tool calls are left open: an argument that was cut short must not look whole to whoever runs the call.
bool is_json(const Grammar& grammar) {
  return !grammar.or_calls &&
         (std::holds_alternative<JsonObject>(grammar.answer) || std::holds_alternative<JsonSchema>(grammar.answer));
}

// Different grammars give different keys.
class Key {
 public:
  explicit Key(const Grammar& grammar) : text(std::to_string(grammar.answer.index()) + ' ') {
    add({grammar.reasoning_start, grammar.reasoning_end});
    std::visit([this](const auto& answer) { add_answer(answer); }, grammar.answer);
    text += '|';
    if (grammar.or_calls) add_answer(*grammar.or_calls);
  }

  std::string text;

 private:
  void add(std::initializer_list<std::string_view> parts) {
    for (const std::string_view part : parts) text += format_text("{}:{}", part.size(), part);
  }
  void add_answer(const JsonObject&) {}
  void add_answer(const JsonSchema& json) { add({json.schema}); }
  void add_answer(const Regex& regex) { add({regex.pattern}); }
  void add_answer(const Ebnf& ebnf) { add({ebnf.rules}); }
  void add_answer(const Choice& choice) {
    for (const std::string& option : choice.options) add({option});
  }
  void add_answer(const TextThenCalls& mixed) {
    add({mixed.opener});
    add_answer(mixed.calls);
  }
  void add_answer(const ToolCalls& calls) {
    add({calls.before, calls.separator, calls.after, calls.parallel ? "many" : "one",
         calls.arguments == ToolCalls::Arguments::xml ? "xml" : "json"});
    for (const ToolCall& tool : calls.tools) add({tool.name, tool.before, tool.schema, tool.after});
  }
};

}  // namespace

struct Compiler::State {
  void read_vocabulary() {
    int32_t num_ids = tokenizer.num_ids();
    for (const int32_t id : end_tokens) num_ids = std::max(num_ids, id + 1);
    std::vector<std::string> texts(num_ids);
    for (int32_t id = 0; id < num_ids; ++id) {
      if (std::ranges::count(end_tokens, id) != 0) continue;
      if (!tokenizer.is_special(id)) {
        texts[id] = tokenizer.bytes_of(id);
      } else if (const std::string_view text = *tokenizer.token_of(id); !text.empty()) {
        special_tokens.push_back({std::string(text), id});
      }
    }
    guard = std::make_shared<Utf8Guard>(texts);
    for (const SpecialToken& token : special_tokens) texts[token.id] = special_spelling;
    spellings = std::make_shared<const Spellings>(std::move(texts), !end_tokens.empty());
    const xgrammar::TokenizerInfo vocabulary(spellings->by_id(), xgrammar::VocabType::RAW, num_ids, end_tokens);
    // A mask is worked out when a reply first needs it: most of a large grammar's never are.
    compiler.emplace(vocabulary, /*max_threads=*/1, /*cache_enabled=*/false, /*max_memory_bytes=*/-1,
                     /*enable_dynamic_compilation=*/true);
  }

  std::unique_ptr<Constraint> start(const Compiled& compiled) const {
    // A model without end tokens has no other way to stop than at the first place where it may.
    xgrammar::GrammarMatcher matcher(compiled.grammar, std::nullopt,
                                     /*terminate_without_stop_token=*/end_tokens.empty());
    return std::make_unique<Matcher>(std::move(matcher), guard, compiled.closer.get());
  }

  std::string spelled(std::string_view marker) const {
    return std::string(std::ranges::count(special_tokens, marker, &SpecialToken::text) > 0 ? special_spelling : marker);
  }

  Compiled compile(const Grammar& grammar) {
    const EbnfText ebnf = write_ebnf(grammar, special_tokens);
    try {
      Compiled compiled{compiler->CompileGrammar(ebnf.rules, ebnf.root)};
      if (is_json(grammar)) {
        ReasoningMarks marks{spelled(grammar.reasoning_start), spelled(grammar.reasoning_end)};
        compiled.closer = std::make_shared<const Closer>(compiled.grammar.GetGrammar(), spellings, std::move(marks));
      }
      // A grammar that cannot even start is refused now.
      std::vector<uint32_t> mask(guard->mask(Utf8Guard::whole).size());
      start(compiled)->fill_mask(mask);
      return compiled;
    } catch (const std::runtime_error& error) {
      fail("the grammar is refused: {:.300}", error.what());
    }
  }

  Tokenizer tokenizer;
  std::vector<int32_t> end_tokens;

  std::once_flag vocabulary_is_read;
  std::shared_ptr<const Utf8Guard> guard;
  std::shared_ptr<const Spellings> spellings;
  std::vector<SpecialToken> special_tokens;
  std::optional<xgrammar::GrammarCompiler> compiler;

  std::mutex mutex;
  std::list<std::pair<std::string, std::shared_future<Compiled>>> recent;  // the most recently used first; refusals too
};

Compiler::Compiler(Tokenizer tokenizer, std::vector<int32_t> end_tokens)
    : state_(new State{.tokenizer = std::move(tokenizer), .end_tokens = std::move(end_tokens)}) {}

Compiler::~Compiler() = default;

std::unique_ptr<Constraint> Compiler::compile(const Grammar& grammar) const {
  State& state = *state_;
  std::string key = Key(grammar).text;
  if (key.size() > max_grammar_bytes) {
    fail("the grammar or its schemas are longer than {}. Shorten them.", format_bytes(max_grammar_bytes));
  }
  std::call_once(state.vocabulary_is_read, [&] { state.read_vocabulary(); });

  // The first to ask compiles, outside the lock, and others who ask for the same grammar wait for it.
  std::packaged_task<Compiled()> task;
  std::shared_future<Compiled> compiled;
  {
    const std::scoped_lock lock(state.mutex);
    const auto known = std::ranges::find_if(state.recent, [&](const auto& entry) { return entry.first == key; });
    if (known != state.recent.end()) {
      state.recent.splice(state.recent.begin(), state.recent, known);
    } else {
      task = decltype(task)([&] { return state.compile(grammar); });
      state.recent.emplace_front(std::move(key), task.get_future());
      if (state.recent.size() > max_cached_grammars) state.recent.pop_back();
    }
    compiled = state.recent.front().second;
  }
  if (task.valid()) task();
  return state.start(compiled.get());
}

}  // namespace tessera::grammar
