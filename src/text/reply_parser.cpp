// A state machine over the text. No state decides anything until the text that decides it has come, or ended.
#include "text/reply_parser.h"

#include <algorithm>
#include <utility>

namespace tessera {
namespace {

constexpr std::string_view spaces = " \t\r\n";

bool is_space(char c) { return spaces.find(c) != std::string_view::npos; }

bool is_mistral(ToolFormat format) { return format == ToolFormat::mistral || format == ToolFormat::mistral_args; }

bool is_bare_name(std::string_view name) { return !name.empty() && std::ranges::none_of(name, is_space); }

}  // namespace

ReplyParser::ReplyParser(std::shared_ptr<const ReplySyntax> syntax)
    : syntax_(std::move(syntax)), state_(syntax_->reasoning == Reasoning::off ? State::answer_start : State::opening) {}

void ReplyParser::push(std::string_view piece, Reply& reply) {
  if (done()) return;
  text_ += piece;
  while (step(reply)) {
  }
}

// After a call, text that is held back is a tag or another call that was cut short, unless content led up to it.
void ReplyParser::finish(Reply& reply) {
  ended_ = true;
  if (call_is_open_) {
    if (state_ == State::parameter) reply.tool_calls.back().arguments += '}';
    close_call(reply);
  } else if (reply.tool_calls.empty()) {
    push("", reply);
    if (state_ != State::reasoning && !done()) {
      give_up_call(reply);
      reply.content += spaces_;
    }
  } else if (state_ == State::content && !reply.content.empty()) {
    push("", reply);
  }
  state_ = State::done;
}

bool ReplyParser::step(Reply& reply) {
  switch (state_) {
    case State::opening:
      return read_opening();
    case State::reasoning:
      return read_reasoning(reply);
    case State::answer_start:
      return read_answer_start();
    case State::content:
      return read_content(reply);
    case State::call:
      return read_call(reply);
    case State::member:
      return read_member(reply);
    case State::key:
      return read_json_value(key_) && enter(State::colon);
    case State::colon:
      if (!skip_spaces()) return false;
      return accept({":"}) == ":" ? enter(State::value) : close_call(reply);
    case State::value:
      return read_member_value(reply);
    case State::bare_name:
      return read_bare_name(reply);
    case State::call_id:
      return !read_until({"[ARGS]"}, value_).empty() && open_call(reply) && enter(State::bare_arguments);
    case State::bare_arguments:
      return read_json_value(reply.tool_calls.back().arguments) && close_call(reply);
    case State::function_name:
      if (read_until({">"}, name_).empty()) return false;
      if (!is_bare_name(name_)) return give_up_call(reply);
      arguments_ = "{";
      return open_call(reply) && enter(State::parameter);
    case State::parameter:
      return read_parameter(reply);
    case State::parameter_name:
      return !read_until({">"}, key_).empty() && enter(State::parameter_start);
    case State::parameter_start: {
      if (!accept({"\n"})) return false;
      std::string& arguments = reply.tool_calls.back().arguments;
      type_ = ParameterType(syntax_->find_tool(name_), key_);
      arguments += arguments == "{" ? "\"" : ", \"";
      arguments += json_escaped(key_) + (type_.is_always_string() ? "\": \"" : "\": ");
      return enter(State::parameter_value);
    }
    case State::parameter_value:
      return read_parameter_value(reply);
    case State::after_call:
      return read_after_call();
    case State::done:
      break;
  }
  return false;
}

// A model whose prompt opened the reasoning may open it again.
bool ReplyParser::read_opening() {
  if (!skip_spaces() && !ended_) return false;
  const auto marker = accept({reasoning_start});
  if (!marker) return false;
  if (!marker->empty() || syntax_->reasoning == Reasoning::open) return enter(State::reasoning);
  at_ = 0;
  return enter(State::answer_start);
}

bool ReplyParser::read_reasoning(Reply& reply) {
  std::string text;
  const bool is_over = !read_until({reasoning_end}, text).empty();
  add_trimmed(text, true, reply.reasoning);
  if (!is_over) return false;
  has_reasoned_ = true;
  spaces_.clear();
  unplaced_ = at_;
  return enter(State::answer_start);
}

// Llama 3 needs no marker for a call that begins the answer.
bool ReplyParser::read_answer_start() {
  if (syntax_->tool_format != ToolFormat::llama3) return enter(State::content);
  if (!skip_spaces()) return false;
  if (text_[at_] == '{') return enter(State::call);
  at_ = unplaced_;
  return enter(State::content);
}

bool ReplyParser::read_content(Reply& reply) {
  std::string text;
  std::string_view marker;
  if (syntax_->tool_format == ToolFormat::none) {
    read_until({}, text);
  } else {
    marker = read_until({syntax_->markers().front()}, text);
  }
  add_content(text, reply);
  unplaced_ = at_ - marker.size();
  return !marker.empty() && enter(State::call);
}

bool ReplyParser::read_call(Reply& reply) {
  if (!skip_spaces()) return false;
  name_.clear();
  arguments_.clear();
  const ToolFormat format = syntax_->tool_format;
  const auto start = format == ToolFormat::qwen3_coder ? accept({"<function="})
                     : is_mistral(format)              ? accept({"{", "["})
                                                       : accept({"{"});
  if (!start) return false;
  if (start == "[") return true;
  if (start == "{") return enter(State::member);
  if (start == "<function=") return enter(State::function_name);
  return is_mistral(format) ? enter(State::bare_name) : give_up_call(reply);
}

bool ReplyParser::read_member(Reply& reply) {
  if (!skip_spaces()) return false;
  key_.clear();
  if (text_[at_] == '"') return enter(State::key);
  const auto mark = accept({",", "}"});
  if (mark == ",") return true;
  if (mark == "}" && !call_is_open_ && !open_call(reply)) return give_up_call(reply);
  return close_call(reply);
}

// The call opens as soon as its name is known and an object of arguments begins, so that those can stream.
bool ReplyParser::read_member_value(Reply& reply) {
  const bool is_arguments = key_ == R"("arguments")" || key_ == R"("parameters")";
  if (!nesting_.started) {
    if (!skip_spaces()) return false;
    if (is_arguments && call_is_open_) key_.clear();  // a second set of arguments is skipped
    if (is_arguments && !call_is_open_ && text_[at_] == '{') {
      arguments_.clear();
      open_call(reply);
    }
    nesting_.started = true;
    return true;
  }
  if (is_arguments && call_is_open_) return read_json_value(reply.tool_calls.back().arguments) && enter(State::member);
  if (!read_json_value(value_)) return false;
  if (key_ == R"("name")") name_ = json_string(value_).value_or("");
  // Some models write the arguments as a string of JSON.
  if (is_arguments && value_ != "null") arguments_ = json_string(value_).value_or(value_);
  return enter(State::member);
}

bool ReplyParser::read_bare_name(Reply& reply) {
  const std::string_view end = read_until({"[CALL_ID]", "[ARGS]", "{"}, name_);
  if (end.empty()) return false;
  if (!is_bare_name(name_)) return give_up_call(reply);
  if (end == "[CALL_ID]") return enter(State::call_id);
  if (end == "{") --at_;
  return open_call(reply) && enter(State::bare_arguments);
}

bool ReplyParser::read_parameter(Reply& reply) {
  if (!skip_spaces()) return false;
  const auto tag = accept({"<parameter=", "</function>"});
  if (!tag) return false;
  key_.clear();
  if (tag == "<parameter=") return enter(State::parameter_name);
  reply.tool_calls.back().arguments += '}';
  return close_call(reply);
}

bool ReplyParser::read_parameter_value(Reply& reply) {
  std::string& arguments = reply.tool_calls.back().arguments;
  const bool is_over = !read_until({"\n</parameter>", "</parameter>"}, value_).empty();
  if (type_.is_always_string()) arguments += json_escaped(std::exchange(value_, {}));
  if (!is_over) return false;
  arguments += type_.is_always_string() ? "\"" : type_.to_json(value_);
  return enter(State::parameter);
}

bool ReplyParser::read_after_call() {
  if (!skip_spaces()) return false;
  const auto mark = accept({"</tool_call>", "]", ",", ";", "{", "<function="});
  if (!mark) return false;
  if (mark == "," || mark == ";") return true;
  const bool is_call = mark == "{" || mark == "<function=";
  if (is_call) at_ -= mark->size();
  unplaced_ = at_;
  return enter(is_call ? State::call : State::content);
}

bool ReplyParser::enter(State state) {
  state_ = state;
  value_.clear();
  nesting_ = {};
  return true;
}

// Returns whether there is a name for it. Without a marker, only the name of a tool tells a call from other JSON.
bool ReplyParser::open_call(Reply& reply) {
  call_is_open_ = syntax_->tool_format == ToolFormat::llama3 ? syntax_->find_tool(name_) != nullptr : !name_.empty();
  if (call_is_open_) reply.tool_calls.push_back({name_, arguments_});
  return call_is_open_;
}

bool ReplyParser::close_call(Reply& reply) {
  if (!call_is_open_) return give_up_call(reply);
  call_is_open_ = false;
  if (reply.tool_calls.back().arguments.empty()) reply.tool_calls.back().arguments = "{}";
  return enter(syntax_->parallel_calls ? State::after_call : State::done);
}

bool ReplyParser::give_up_call(Reply& reply) {
  add_content(std::string_view(text_).substr(unplaced_, at_ - unplaced_), reply);
  unplaced_ = at_;
  return enter(State::content);
}

void ReplyParser::add_content(std::string_view text, Reply& reply) {
  add_trimmed(text, has_reasoned_ || !reply.tool_calls.empty(), reply.content);
  if (syntax_->tool_format == ToolFormat::none) reply.content += std::exchange(spaces_, {});
}

void ReplyParser::add_trimmed(std::string_view text, bool trim_start, std::string& out) {
  if (trim_start && out.empty()) {
    spaces_.clear();
    text.remove_prefix(std::min(text.find_first_not_of(spaces), text.size()));
  }
  const size_t end = text.find_last_not_of(spaces) + 1;  // 0 if it is all spaces
  if (end > 0) out.append(std::exchange(spaces_, {})).append(text.substr(0, end));
  spaces_ += text.substr(end);
}

std::optional<std::string_view> ReplyParser::accept(std::initializer_list<std::string_view> texts) {
  const std::string_view rest = std::string_view(text_).substr(at_);
  for (const std::string_view text : texts) {
    if (rest.starts_with(text)) {
      at_ += text.size();
      return text;
    }
    if (!ended_ && text.starts_with(rest)) return {};
  }
  return "";
}

std::string_view ReplyParser::read_until(std::initializer_list<std::string_view> ends, std::string& out) {
  while (at_ < text_.size()) {
    const auto end = accept(ends);
    if (end != "") return end.value_or("");
    out += text_[at_++];
  }
  return {};
}

bool ReplyParser::read_json_value(std::string& out) {
  if (!nesting_.started && !skip_spaces()) return false;
  nesting_.started = true;
  while (at_ < text_.size()) {
    const char c = text_[at_];
    const bool is_closer = c == '}' || c == ']';
    if (!nesting_.in_string && nesting_.depth == 0 && (is_closer || c == ',' || is_space(c))) return true;
    out += text_[at_++];
    if (nesting_.in_string) {
      nesting_.in_string = nesting_.escaped || c != '"';
      nesting_.escaped = !nesting_.escaped && c == '\\';
      if (!nesting_.in_string && nesting_.depth == 0) return true;
    } else if (c == '"') {
      nesting_.in_string = true;
    } else if (c == '{' || c == '[') {
      ++nesting_.depth;
    } else if (is_closer && --nesting_.depth == 0) {
      return true;
    }
  }
  return false;
}

bool ReplyParser::skip_spaces() {
  while (at_ < text_.size() && is_space(text_[at_])) ++at_;
  return at_ < text_.size();
}

}  // namespace tessera
