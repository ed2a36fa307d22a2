// Mutations that keep JSON well formed, without which a fuzzer seldom gets past the JSON library to our own readers.
#include <cstring>
#include <nlohmann/json.hpp>
#include <random>
#include <vector>

#include "base/json.h"
#include "fuzzer.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

using namespace tessera;

namespace {

constexpr std::string_view edge_values = R"([null, true, false, "", [], {}, 0, 1, 2, -1, 0.5, 1e-300, 1e39, -1e308, 255,
  65536, 2147483647, 2147483648, -2147483649, 9223372036854775807, -9223372036854775808, 18446744073709551615])";

struct Node {
  Json* value;
  Json* parent;  // null for the root
  std::string key;
  size_t position;
};

class Document {
 public:
  Document(const uint8_t* data, size_t size, unsigned seed) : random_(seed) {
    if (!fuzz::accepts([&] { root_ = parse_json(fuzz::text_of(data, size), "input"); })) return;
    nodes_.push_back({&root_, nullptr, "", 0});
    for (size_t i = 0; i < nodes_.size(); ++i) {
      Json* parent = nodes_[i].value;
      if (!parent->is_structured()) continue;
      size_t position = 0;
      for (const auto& item : parent->items()) nodes_.push_back({&item.value(), parent, item.key(), position++});
    }
  }

  bool is_json() const { return !nodes_.empty(); }
  size_t below(size_t limit) { return random_() % limit; }
  const Node& pick() { return nodes_[below(nodes_.size())]; }

  // Puts a value beside any other.
  void insert(const std::string& key, Json value) {
    Json* parent = pick().parent;
    if (parent == nullptr) return;
    (parent->is_object() ? (*parent)[key] : parent->emplace_back()) = std::move(value);
  }

  // Returns the size, which is 0 if it does not fit.
  size_t write(uint8_t* out, size_t max_size) const {
    const std::string text = root_.dump(-1, ' ', false, Json::error_handler_t::ignore);
    if (text.size() > max_size) return 0;
    std::copy(text.begin(), text.end(), out);
    return text.size();
  }

 private:
  std::mt19937 random_;
  Json root_;
  std::vector<Node> nodes_;
};

std::string mutated(std::string text) {
  const size_t size = text.size();
  text.resize(size + 32);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  return text;
}

void mutate(Document& document) {
  static const Json edges = parse_json(edge_values, "the edge values");
  const Node& node = document.pick();
  switch (document.below(8)) {
    case 0:
      *node.value = *document.pick().value;
      break;
    case 1:
      document.insert(document.below(2) == 0 ? node.key : mutated(""), *node.value);
      break;
    case 2:
      if (node.parent != nullptr) node.parent->erase(std::next(node.parent->begin(), node.position));
      break;
    case 3:
      *node.value = edges[document.below(edges.size())];
      break;
    default:
      if (node.value->is_string()) {
        *node.value = mutated(document.below(4) == 0 ? "" : node.value->get<std::string>());
      } else if (node.value->is_boolean()) {
        *node.value = !node.value->get<bool>();
      } else if (node.value->is_number()) {
        *node.value = static_cast<int>(document.below(40)) - 4;
      }
  }
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  if (seed % 4 != 0) {
    Document document(data, size, seed);
    if (document.is_json()) {
      mutate(document);
      if (const size_t written = document.write(data, max_size)) return written;
    }
  }
  return LLVMFuzzerMutate(data, size, max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* data, size_t size, const uint8_t* donor_data,
                                            size_t donor_size, uint8_t* out, size_t max_size, unsigned seed) {
  Document document(data, size, seed);
  Document donor(donor_data, donor_size, seed + 1);
  if (!document.is_json() || !donor.is_json()) return 0;
  const Node& graft = donor.pick();
  document.insert(graft.key, *graft.value);
  return document.write(out, max_size);
}
