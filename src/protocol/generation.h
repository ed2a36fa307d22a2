// What a request asks of the engine, of a grammar, and of the parser of its reply.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/generation_config.h"
#include "engine/engine.h"
#include "grammar/grammar.h"
#include "protocol/prompter.h"
#include "protocol/request.h"
#include "text/reply_syntax.h"

namespace tessera::protocol {

// The options, then the checkpoint's defaults, then OpenAI's. `bad_words` are left to `tokenize_bad_words`.
GenerationRequest generation_request(std::vector<int32_t> prompt, const Options& options,
                                     const GenerationConfig& defaults);

// The checkpoint's defaults, less those that the request's own fields rule out.
GenerationConfig defaults_for(const Request& request, GenerationConfig defaults);

// Each word as it opens a text, and as it follows a space.
TokenLists tokenize_bad_words(const Options& options, const std::optional<Tokenizer>& tokenizer);

// Throws RequestError for a bad tool, and for tools whose calls could not be read back.
ReplySyntax reply_syntax(const Request& request, const Prompter& prompter, std::string_view rendered_prompt);

// Nothing if the answer is free.
std::optional<grammar::Grammar> grammar_of(const Request& request, const ReplySyntax& syntax);

// For a free answer: holds any calls of `strict` tools to their schemas. Nothing if there are no such tools, or if the
// format has no marker that tells a call from text.
std::optional<grammar::Grammar> strict_grammar_of(const Request& request, const ReplySyntax& syntax);

}  // namespace tessera::protocol
