// Byte-pair encoding of one word.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <unordered_map>
#include <vector>

#include "io/json.hpp"

namespace hearth::detail {

using TokenId = int32_t;
using Vocabulary = std::unordered_map<std::string, TokenId>;

/// Throws unless the value is a whole number that an id can hold.
TokenId read_token_id(const Json& value);

/// The file spells each byte as a printable character, a space as Ġ. This gives the bytes back. A
/// token with any other character stands for its own UTF-8.
std::string bytes_of_token(const std::string& token);

class Bpe {
 public:
  /// Throws, naming the kind, for any other model.
  explicit Bpe(const Json& model);

  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }

  /// Appends the word's ids. A word of n bytes takes O(n log n).
  void encode(std::string_view word, std::vector<int64_t>& ids) const;

 private:
  struct Merge {
    int32_t rank;
    TokenId result;
  };

  void read_merges(const Json& merges);
  [[nodiscard]] const Merge* find_merge(TokenId left, TokenId right) const;
  [[nodiscard]] std::vector<TokenId> ids_of_bytes(std::string_view word) const;
  void merge(std::vector<TokenId>& symbols) const;

  Vocabulary vocabulary_;
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<std::optional<TokenId>, 256> byte_ids_;
  std::optional<TokenId> unknown_;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;
  mutable std::atomic<bool> warned_of_dropping_ = false;
};

}  // namespace hearth::detail
