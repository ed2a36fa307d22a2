// tile-profile's command line: flags that each take a value, and the lists, ranges and shapes in those values.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tessera::tile::profile {

class Flags {
 public:
  // `words` holds "--name value", "--name=value" and operands. `defaults` names every flag that there is.
  Flags(const std::vector<std::string>& words, std::map<std::string, std::string> defaults,
        bool takes_operands = false);

  const std::string& text(const std::string& name) const { return values_.at(name); }
  const std::vector<std::string>& operands() const { return operands_; }
  int32_t number(const std::string& name, int32_t least) const;

  // In lower case, and split at commas.
  std::vector<std::string> list(const std::string& name) const;

  // Each item is N, FIRST:LAST:STEP or FIRST:LAST:*FACTOR, and at least 1.
  std::vector<int32_t> numbers(const std::string& name) const;

 private:
  std::map<std::string, std::string> values_;
  std::vector<std::string> operands_;
};

std::string lower_case(std::string text);
std::vector<std::string> split_at(const std::string& text, char separator);

// `where` names the text's source in an error.
int32_t parse_number(const std::string& text, int32_t least, const std::string& where);

// Prints a line at once, so that a long sweep that is stopped loses nothing.
void print_line(const std::string& line);

}  // namespace tessera::tile::profile
