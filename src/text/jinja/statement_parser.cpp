// Reads a template's tags, and the blocks between them.
#include <algorithm>
#include <utility>

#include "text/jinja/expression_parser.h"
#include "text/jinja/syntax.h"

namespace tessera::jinja {
namespace {

using Kind = Statement::Kind;

class StatementParser {
 public:
  StatementParser(std::span<const Token> tokens, int& line) : in_(tokens, line) {}

  // Reads up to and including the `{%` before one of the `endings`; with none, up to the end of the template.
  Block block(std::initializer_list<std::string_view> endings) {
    const DepthGuard guard = in_.descend();
    Block statements;
    while (true) {
      const Token& token = in_.take();
      if (token.kind == TokenKind::end) {
        if (endings.size() > 0) fail("the template ends where '{}' is expected", *std::rbegin(endings));
        return statements;
      }
      Statement statement{.line = token.line};
      if (token.kind == TokenKind::data) {
        statement.expressions.push_back(in_.literal(token.text));
      } else if (token.kind == TokenKind::print_begin) {
        statement.expressions.push_back(in_.tuple());
        in_.expect(TokenKind::print_end, "'}}'");
      } else {
        if (std::any_of(endings.begin(), endings.end(), [&](auto word) { return in_.at(word); })) return statements;
        read_tag(statement);
        end_tag();
      }
      statements.push_back(std::move(statement));
    }
  }

 private:
  void end_tag() { in_.expect(TokenKind::block_end, "'%}'"); }

  // Ends the opening tag and reads the block that follows it.
  void read_body(Statement& statement, std::initializer_list<std::string_view> endings) {
    in_.accept(":");
    end_tag();
    statement.blocks.push_back(block(endings));
  }

  void read_last_body(Statement& statement, std::string_view ending) {
    read_body(statement, {ending});
    in_.expect(ending);
  }

  // A body whose text is kept: break and continue cannot leave it.
  void read_captured_body(Statement& statement, std::string_view ending) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    read_last_body(statement, ending);
    in_loop_ = was_in_loop;
  }

  void read_else(Statement& statement, std::string_view ending) {
    if (in_.accept("else")) return read_last_body(statement, ending);
    in_.expect(ending);
    statement.blocks.emplace_back();
  }

  void read_tag(Statement& statement) {
    const std::string& name = in_.expect(TokenKind::name, "the name of a tag").text;
    if (name == "if") return read_if(statement);
    if (name == "for") return read_for(statement);
    if (name == "set") return read_set(statement);
    if (name == "with") return read_with(statement);
    if (name == "macro") return read_macro(statement);
    if (name == "filter" || name == "generation") {
      Expression text = in_.node(Expression::Kind::captured);
      statement.expressions.push_back(name == "filter" ? in_.filters(std::move(text)) : std::move(text));
      return read_captured_body(statement, "end" + name);
    }
    if (name == "break" || name == "continue") {
      if (!in_loop_) fail("'{}' is not directly inside a loop", name);
      statement.kind = name == "break" ? Kind::loop_break : Kind::loop_continue;
      return;
    }
    if (name.starts_with("end") || name == "else" || name == "elif") fail("'{:.40}' is out of place", name);
    fail("the tag '{:.40}' is not supported", name);
  }

  void read_if(Statement& statement) {
    statement.kind = Kind::branch;
    do {
      statement.expressions.push_back(in_.tuple(false));
      read_body(statement, {"elif", "else", "endif"});
    } while (in_.accept("elif"));
    read_else(statement, "endif");
  }

  void read_for(Statement& statement) {
    statement.kind = Kind::loop;
    statement.expressions.push_back(in_.target());
    in_.expect("in");
    statement.expressions.push_back(in_.tuple(false));
    if (in_.accept("if")) statement.expressions.push_back(in_.expression());
    if (in_.accept("recursive")) fail("a 'recursive' loop is not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    read_body(statement, {"else", "endfor"});
    in_loop_ = was_in_loop;
    read_else(statement, "endfor");
  }

  void read_set(Statement& statement) {
    statement.kind = Kind::assignment;
    statement.expressions.push_back(in_.target());
    if (in_.accept("=")) return statement.expressions.push_back(in_.tuple());
    Expression text = in_.node(Expression::Kind::captured);
    statement.expressions.push_back(in_.accept("|") ? in_.filters(std::move(text)) : std::move(text));
    read_captured_body(statement, "endset");
  }

  void read_with(Statement& statement) {
    statement.kind = Kind::with;
    while (in_.peek().kind != TokenKind::block_end) {
      if (!statement.expressions.empty()) in_.expect(",");
      statement.expressions.push_back(in_.target());
      in_.expect("=");
      statement.expressions.push_back(in_.expression());
    }
    read_last_body(statement, "endwith");
  }

  void read_macro(Statement& statement) {
    statement.kind = Kind::macro;
    statement.expressions.push_back(in_.variable());
    in_.expect("(");
    while (!in_.accept(")")) {
      if (statement.expressions.size() > 1) in_.expect(",");
      const Expression parameter = in_.variable();
      statement.expressions.push_back(parameter);
      statement.expressions.push_back(in_.accept("=") ? in_.expression() : in_.literal(Undefined{parameter.name}));
    }
    read_captured_body(statement, "endmacro");
  }

  ExpressionParser in_;
  bool in_loop_ = false;
};

}  // namespace

Block parse(std::span<const Token> tokens, int& line) { return StatementParser(tokens, line).block({}); }

}  // namespace tessera::jinja
