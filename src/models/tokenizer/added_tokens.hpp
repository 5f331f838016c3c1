// Tokens that are found in the text as they are, before it is cut into words.
#pragma once

#include <bitset>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "models/tokenizer/bpe.hpp"

namespace hearth::detail {

struct AddedToken {
  TokenId id = 0;
  bool single_word = false;  ///< It counts only where no word goes on before or after it.
  bool lstrip = false;       ///< It swallows the white space before it.
  bool rstrip = false;       ///< It swallows the white space after it.
};

class AddedTokens {
 public:
  /// The content is not empty.
  void add(const std::string& content, const AddedToken& token);

  /// Appends the id of each token in the text, the leftmost and then the longest, and passes the
  /// text around them to `between`, all in order.
  void split(std::string_view text, std::vector<int64_t>& ids,
             const std::function<void(std::string_view)>& between) const;

 private:
  using ByContent = std::map<std::string, AddedToken, std::less<>>;

  [[nodiscard]] const ByContent::value_type* longest_prefix_of(std::string_view text) const;

  ByContent tokens_;
  std::bitset<256> first_bytes_;
};

}  // namespace hearth::detail
