// A JSON Schema whose keywords have all been checked: each is well formed, and either enforceable or a mere note.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "grammar/language.h"
#include "grammar/scalars.h"

namespace tessera::grammar {

// Below, a `node` is the whole schema or any schema inside it.
class Schema {
 public:
  Schema(std::string_view text, Budget& budget);
  ~Schema();

  const Json& root() const { return *root_; }
  Budget& budget() const { return budget_; }

  [[noreturn]] void refuse(const Json& node, std::string_view keyword, std::string_view reason) const;

  // Null where the node lacks the keyword, or its draft says to pass over it.
  const Json* find(const Json& node, std::string_view keyword) const;
  // The elements of a keyword's array.
  std::vector<const Json*> list(const Json& node, std::string_view keyword) const;

  // What a node says, whichever draft's words it uses.
  const Json* reference(const Json& node) const;
  bool allows_type(const Json& node, std::string_view type) const;
  std::vector<Bound> bounds(const Json& node) const;
  // Of "Length", "Items" or "Properties": the least and the most.
  std::pair<int64_t, int64_t> sizes(const Json& node, const std::string& what) const;
  std::vector<const Json*> leading_items(const Json& node) const;
  const Json* other_items(const Json& node) const;
  std::vector<const Json*> property_schemas(const Json& node, const std::string& name) const;
  // For each name, what its presence asks: an array of more names, or a schema.
  std::vector<std::pair<std::string, const Json*>> dependencies(const Json& node) const;
  const Language& pattern(const std::string& text) const { return patterns_.at(text); }
  const Language* format(const Json& node) const;

  bool validates(const Json& node, const Json& value) const;

  // Held by whatever recurses through references, which may go round for ever.
  class Descent {
   public:
    Descent(const Schema& schema, const Json& node);
    ~Descent() { --depth_; }
    Descent(const Descent&) = delete;

   private:
    int& depth_;
  };

 private:
  struct Place {
    const Json* node;
    std::string pointer;
    bool has_own_base = false;  // it is under an `$id` other than the root's
  };

  void check(const Place& place, std::vector<Place>& pending);
  void check_keyword(const Place& place, const std::string& keyword, const Json& value, std::vector<Place>& pending);
  Place resolve(const Place& place, const std::string& reference) const;
  void add_pattern(const Json& node, std::string_view keyword, const std::string& text);

  bool validates_own_keywords(const Json& node, const Json& value) const;
  bool validates_object(const Json& node, const Json& value) const;

  std::unique_ptr<const Json> root_;
  Budget& budget_;
  bool references_stand_alone_ = false;  // as they do up to draft 7
  std::map<const Json*, std::string> pointers_;
  std::map<const Json*, const Json*> references_;
  std::map<std::string, Language> patterns_;
  std::map<std::string, Language> formats_;
  mutable int depth_ = 0;
};

// "null", "boolean", "integer", "number" for any other number, "string", "array" or "object".
std::string_view type_of(const Json& value);

}  // namespace tessera::grammar
