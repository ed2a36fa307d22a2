// What xgrammar leaves for its host to define: its logging, and the converters that cmake/Xgrammar.cmake leaves out.
#include <json_schema_converter.h>
#include <lark_converter.h>
#include <regex_converter.h>
#include <support/utils.h>
#include <xgrammar/grammar.h>

#include "base/error.h"

namespace xgrammar {
namespace {

[[noreturn]] void refuse_converter() { throw tessera::Error("xgrammar was built to read only EBNF."); }

}  // namespace

void LogFatalImpl(const std::string& /*file*/, int /*lineno*/, const std::string& message) {
  throw tessera::Error(message);
}

// With plain EBNF it only reports refused tokens, which its callers learn from the result.
void LogMessageImpl(const std::string& /*file*/, int /*lineno*/, int /*level*/, const std::string& /*message*/) {}

// NOLINTBEGIN(performance-unnecessary-value-param): the signature is xgrammar's.
Grammar JSONSchemaToGrammar(const std::string&, bool, std::optional<int>,
                            std::optional<std::pair<std::string, std::string>>, bool, std::optional<int>, bool,
                            JSONFormat, std::vector<std::string>) {
  refuse_converter();
}
// NOLINTEND(performance-unnecessary-value-param)

std::string RegexToEBNF(const std::string&, bool) { refuse_converter(); }

Grammar LarkToGrammar(const std::string&, const std::optional<TokenizerInfo>&, const std::vector<NamedGrammar>&) {
  refuse_converter();
}

Result<Grammar, StructuralTagError> StructuralTagToGrammar(const std::string&, const std::optional<TokenizerInfo>&) {
  refuse_converter();
}

}  // namespace xgrammar
