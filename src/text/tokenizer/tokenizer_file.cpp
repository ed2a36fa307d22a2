// A SAX handler that builds a tree, except inside the two big tables.
#include "text/tokenizer/tokenizer_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/format.h"

namespace tessera {
namespace {

class Handler final : public nlohmann::json_sax<SortedJson> {
 public:
  Handler(std::string_view source, SortedJson& tree, ModelTables& tables)
      : source_(source), tree_(tree), tables_(tables) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_float(double value, const std::string&) override { return add(value); }
  bool binary(binary_t&) override { return false; }  // JSON text has none

  bool number_unsigned(uint64_t value) override {
    if (place_ != Place::vocabulary || value >= Vocabulary::max_ids) return add(value);
    const auto id = static_cast<int32_t>(value);
    if (!tables_.vocabulary.add(key_, id)) reject(format_text("the id {} or its token appears twice", id));
    return true;
  }

  // A merge is spelled ["a", "b"], or "a b" in older files.
  bool string(std::string& value) override {
    if (place_ == Place::merge_pair) {
      pair_.push_back(value);
    } else if (place_ == Place::merges && std::ranges::count(value, ' ') == 1) {
      tables_.merges.push_back({value.substr(0, value.find(' ')), value.substr(value.find(' ') + 1)});
    } else {
      add(value);
    }
    return true;
  }

  bool key(std::string& value) override {
    key_ = value;
    return true;
  }

  bool start_object(size_t) override {
    const bool is_vocabulary = in_model() && key_ == "vocab";
    open(SortedJson::object());
    if (is_vocabulary) place_ = Place::vocabulary;
    return true;
  }

  bool start_array(size_t) override {
    if (place_ == Place::merges) {
      place_ = Place::merge_pair;
      return true;
    }
    const bool is_merges = in_model() && key_ == "merges";
    open(SortedJson::array());
    if (is_merges) place_ = Place::merges;
    return true;
  }

  bool end_object() override { return close(); }

  bool end_array() override {
    if (place_ != Place::merge_pair) return close();
    if (pair_.size() != 2) reject_table_entry();
    tables_.merges.push_back({std::move(pair_[0]), std::move(pair_[1])});
    pair_.clear();
    place_ = Place::merges;
    return true;
  }

  bool parse_error(size_t position, const std::string&, const SortedJson::exception&) override {
    reject(format_text("it is not valid JSON at byte {}", position));
  }

 private:
  enum class Place { tree, vocabulary, merges, merge_pair };

  [[noreturn]] void reject(std::string_view reason) const {
    fail("{} is damaged: {}. Download it again.", source_, reason);
  }

  [[noreturn]] void reject_table_entry() const {
    if (place_ == Place::vocabulary)
      reject(format_text("a token id is not a whole number below {}", Vocabulary::max_ids));
    reject(format_text("merge {} is not two tokens", tables_.merges.size() + 1));
  }

  bool in_model() const { return open_.size() == 2 && top_key_ == "model"; }

  SortedJson& insert(SortedJson value) {
    if (place_ != Place::tree) reject_table_entry();
    if (open_.empty()) return tree_ = std::move(value);
    SortedJson& parent = *open_.back();
    return (parent.is_array() ? parent.emplace_back() : parent[key_]) = std::move(value);
  }

  bool add(SortedJson value) {
    insert(std::move(value));
    return true;
  }

  void open(SortedJson container) {
    if (open_.size() == max_json_depth) reject(format_text("it is nested more than {} levels deep", max_json_depth));
    if (open_.size() == 1) top_key_ = key_;
    open_.push_back(&insert(std::move(container)));
  }

  bool close() {
    open_.pop_back();
    place_ = Place::tree;
    return true;
  }

  std::string_view source_;
  SortedJson& tree_;
  ModelTables& tables_;
  Place place_ = Place::tree;
  std::vector<SortedJson*> open_;  // from the root down
  std::string top_key_;            // of open_[1]
  std::string key_;
  std::vector<std::string> pair_;
};

}  // namespace

ModelTables parse_tokenizer_file(std::string_view text, std::string_view source, SortedJson& tree) {
  ModelTables tables;
  Handler handler(source, tree, tables);
  SortedJson::sax_parse(text, &handler);
  return tables;
}

}  // namespace tessera
