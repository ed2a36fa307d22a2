// Lets Python tests walk grammars: `grammar_driver TOKENIZER_FOLDER END_TOKEN...` answers each line of JSON with one.
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <thread>

#include "base/format.h"
#include "base/json.h"
#include "grammar/compiler.h"

namespace tessera::grammar {
namespace {

ToolCalls read_calls(const Json& job) {
  ToolCalls calls{.arguments = job.value("xml", false) ? ToolCalls::Arguments::xml : ToolCalls::Arguments::json,
                  .before = job.value("before", ""),
                  .separator = job.value("separator", ""),
                  .after = job.value("after", ""),
                  .parallel = job.value("parallel", false)};
  for (const Json& tool : job["tools"]) calls.tools.push_back({tool[0], tool[1], tool[2], tool[3]});
  return calls;
}

Grammar read_grammar(const Json& job) {
  Grammar grammar{.reasoning_start = job.value("reasoning_start", ""), .reasoning_end = job.value("reasoning_end", "")};
  if (job.contains("schema")) grammar.answer = JsonSchema{job["schema"]};
  if (job.contains("regex")) grammar.answer = Regex{job["regex"]};
  if (job.contains("choice")) grammar.answer = Choice{job["choice"].get<std::vector<std::string>>()};
  if (job.contains("ebnf")) grammar.answer = Ebnf{job["ebnf"]};
  if (job.contains("tools")) grammar.answer = read_calls(job);
  if (job.contains("or_calls")) grammar.or_calls = read_calls(job["or_calls"]);
  return grammar;
}

class Driver {
 public:
  Driver(const Tokenizer& tokenizer, const std::vector<int32_t>& end_tokens)
      : tokenizer_(tokenizer), compiler_(tokenizer, end_tokens) {
    for (int32_t id = 0; id < tokenizer.num_ids(); ++id) {
      const std::string bytes = tokenizer.bytes_of(id);
      if (tokenizer.is_special(id) || bytes.find_first_of("\"]}<") != std::string::npos) closers_.push_back(id);
    }
  }

  // `walks` random replies, on two threads that each ask the compiler, and how many tokens of each of `texts` pass.
  Json answer(const Json& job) const {
    const Grammar grammar = read_grammar(job);
    const int32_t max_tokens = job.value("max_tokens", INT32_MAX);
    std::vector<Json> walks(job.value("walks", 0));
    const auto walk_half = [&](size_t first) {
      for (size_t seed = first; seed < walks.size(); seed += 2) {
        try {
          walks[seed] =
              walk(*compiler_.compile(grammar)->within(max_tokens)->clone(), seed, job.contains("max_tokens"));
        } catch (const Error& error) {
          walks[seed] = error.what();
        }
      }
    };
    {
      const std::jthread other(walk_half, 1);
      walk_half(0);
    }
    const std::unique_ptr<TokenConstraint> start = compiler_.compile(grammar)->within(max_tokens);
    Json passed = Json::array();
    for (const Json& ids : job.value("texts", Json::array()))
      passed.push_back(follow(*start->clone(), ids, !job.contains("max_tokens")));
    return {{"walks", walks}, {"passed", passed}};
  }

 private:
  // Wider than the vocabulary, as a model's logits may be, and dirty.
  std::vector<uint32_t> mask_of(TokenConstraint& constraint) const {
    std::vector<uint32_t> mask(tokenizer_.num_ids() / 32 + 3, ~0U);
    constraint.fill_mask(mask);
    return mask;
  }

  static bool allows(const std::vector<uint32_t>& mask, size_t id) { return (mask[id / 32] >> id % 32 & 1) != 0; }

  // Tokens that close something are favoured, more so as the reply grows, so that it ends. One that `rambles`
  // favours none. Now and then the last few tokens are undone and taken again, as drafts are.
  std::vector<int32_t> walk(TokenConstraint& constraint, size_t seed, bool rambles) const {
    std::mt19937 random(seed);
    std::vector<int32_t> ids;
    std::vector<std::vector<uint32_t>> masks;
    while (!constraint.is_finished()) {
      if (ids.size() == 20'000) fail("the walk does not end");
      const std::vector<uint32_t> mask = mask_of(constraint);
      std::vector<int32_t> options;
      if (!rambles && random() % 400 < 80 + std::min<size_t>(ids.size(), 280)) {
        std::ranges::copy_if(closers_, std::back_inserter(options), [&](int32_t id) { return allows(mask, id); });
      }
      if (options.empty()) {
        for (size_t word = 0; word < mask.size(); ++word) {
          for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1)
            options.push_back(word * 32 + std::countr_zero(bits));
        }
      }
      ids.push_back(options[random() % options.size()]);
      if (!constraint.accept(ids.back())) fail("token {} is in the mask, but is not accepted", ids.back());
      masks.push_back(mask);
      if (ids.size() % 16 != seed % 16) continue;
      const size_t first = ids.size() - std::min<size_t>(ids.size(), 3);
      constraint.rollback(ids.size() - first);
      for (size_t i = first; i < ids.size(); ++i) {
        if (mask_of(constraint) != masks[i] || !constraint.accept(ids[i])) fail("a rollback changed token {}", i);
      }
    }
    return ids;
  }

  // Near a limit the mask is not exact: it leaves out tokens that the grammar would accept.
  size_t follow(TokenConstraint& constraint, const Json& ids, bool is_exact) const {
    size_t num_passed = 0;
    for (const int32_t id : ids) {
      const bool is_allowed = allows(mask_of(constraint), id);
      if ((is_allowed || is_exact) && constraint.accept(id) != is_allowed)
        fail("the mask is wrong about token {}: {}", num_passed, is_allowed);
      if (!is_allowed) break;
      ++num_passed;
    }
    return num_passed;
  }

  Tokenizer tokenizer_;
  Compiler compiler_;
  std::vector<int32_t> closers_;
};

}  // namespace
}  // namespace tessera::grammar

int main(int argc, char** argv) try {
  using namespace tessera;
  const Tokenizer tokenizer = Tokenizer::load(argv[1]);
  std::vector<int32_t> end_tokens;
  for (int i = 2; i < argc; ++i) end_tokens.push_back(tokenizer.id_of(argv[i]).value());
  const grammar::Driver driver(tokenizer, end_tokens);
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer = driver.answer(parse_json(line, "the job"));
    } catch (const Error& error) {
      answer = {{"error", error.what()}};
    }
    std::cout << answer.dump() << '\n' << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
