// Splits a model's text into reasoning, content and tool calls as it arrives, in time linear in the text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/reply.h"
#include "text/reply_syntax.h"

namespace tessera {

// The reply does not depend on how the text is cut into pieces. It only ever grows, and of its calls only the last, so
// what a piece adds can be sent at once. Text that begins as a call and turns out to be none is content.
class ReplyParser {
 public:
  explicit ReplyParser(std::shared_ptr<const ReplySyntax> syntax);

  // `piece` is valid UTF-8, and then so is all of `reply`, which must be the same each time.
  void push(std::string_view piece, Reply& reply);
  // Releases what was held back, once the text has ended.
  void finish(Reply& reply);

  // The one call that the syntax allows is complete, and further text is ignored.
  bool done() const { return state_ == State::done; }

 private:
  enum class State : uint8_t {
    opening,
    reasoning,
    answer_start,
    content,
    call,
    // A call that is a JSON object.
    member,
    key,
    colon,
    value,
    // Mistral's, as a name and then arguments.
    bare_name,
    call_id,
    bare_arguments,
    // Qwen3-Coder's.
    function_name,
    parameter,
    parameter_name,
    parameter_start,
    parameter_value,
    after_call,
    done,
  };

  // Where the scan of a JSON value stands.
  struct Nesting {
    bool started = false;
    bool in_string = false;
    bool escaped = false;
    size_t depth = 0;
  };

  // These return whether they got anywhere. If not, they need more text.
  bool step(Reply& reply);
  bool read_opening();
  bool read_reasoning(Reply& reply);
  bool read_answer_start();
  bool read_content(Reply& reply);
  bool read_call(Reply& reply);
  bool read_member(Reply& reply);
  bool read_member_value(Reply& reply);
  bool read_bare_name(Reply& reply);
  bool read_parameter(Reply& reply);
  bool read_parameter_value(Reply& reply);
  bool read_after_call();

  bool enter(State state);
  bool open_call(Reply& reply);
  bool close_call(Reply& reply);
  bool give_up_call(Reply& reply);
  void add_content(std::string_view text, Reply& reply);
  void add_trimmed(std::string_view text, bool trim_start, std::string& out);

  // Takes the first of `texts` that comes next. Empty if none does, and nothing if that is not known yet.
  std::optional<std::string_view> accept(std::initializer_list<std::string_view> texts);
  // Moves the text before the first of `ends` to `out`, and takes and returns that end. Empty if it has not come yet.
  std::string_view read_until(std::initializer_list<std::string_view> ends, std::string& out);
  // Moves the text of a JSON value to `out`, and returns whether it is complete.
  bool read_json_value(std::string& out);
  // Returns whether something else follows.
  bool skip_spaces();

  std::shared_ptr<const ReplySyntax> syntax_;
  State state_;
  std::string text_;
  size_t at_ = 0;        // the text before it has been read
  size_t unplaced_ = 0;  // from here to at_ it is in no part of the reply, and is content if no call comes of it
  bool ended_ = false;
  bool has_reasoned_ = false;
  std::string spaces_;  // held back, since reasoning and the content before a call lose those at their end

  // Of the call being read.
  bool call_is_open_ = false;  // it is the reply's last
  std::string name_;
  std::string arguments_;  // until the call is open
  std::string key_;
  std::string value_;
  Nesting nesting_;
  ParameterType type_;
};

}  // namespace tessera
