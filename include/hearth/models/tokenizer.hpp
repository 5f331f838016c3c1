// Byte-level BPE, as Hugging Face's `tokenizers` computes it from a `tokenizer.json`.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hearth::models {

/// Turns text into token ids and back, by byte-level BPE. Copies share their tables, and any number
/// of threads may use one at once.
class HEARTH_API Tokenizer {
 public:
  /// Reads a `tokenizer.json`, or a folder that holds one. Any other kind of tokenizer than
  /// byte-level BPE is refused by name.
  static Tokenizer load(const std::filesystem::path& path);

  /// Returns the ids of `text`. Throws, naming the byte, if the text is not UTF-8. A special token
  /// that the text spells out always gets its id. `add_special_tokens` adds those of the
  /// post-processor, such as a BOS.
  [[nodiscard]] std::vector<int64_t> encode(std::string_view text,
                                            bool add_special_tokens = true) const;

  /// Returns the UTF-8 text of `ids`. Bytes that form no character become U+FFFD. An id without a
  /// token, as in a model with a padded vocabulary, gives no text.
  [[nodiscard]] std::string decode(std::span<const int64_t> ids,
                                   bool skip_special_tokens = false) const;

  /// Returns the id of a token as the file spells it, such as `<|endoftext|>` or `Ġthe`, or no
  /// value if there is no such token.
  [[nodiscard]] std::optional<int64_t> token_id(std::string_view token) const;

  /// Returns one more than the largest id, added tokens included.
  [[nodiscard]] int64_t size() const;

 private:
  friend class StreamDecoder;
  struct Impl;

  explicit Tokenizer(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<const Impl> impl_;
};

/// Decodes one id at a time, though a character may span several. Together, the pieces equal
/// `Tokenizer::decode` of all the ids.
class HEARTH_API StreamDecoder {
 public:
  /// Keeps a copy of the tokenizer. With `skip_special_tokens`, tokens such as a BOS give no text.
  explicit StreamDecoder(Tokenizer tokenizer, bool skip_special_tokens = false)
      : tokenizer_(std::move(tokenizer)), skip_special_tokens_(skip_special_tokens) {}

  /// Returns the characters that this token completes, which may be none.
  std::string add(int64_t id);

  /// Returns U+FFFD if the last character is unfinished, or else nothing. The decoder then starts
  /// afresh.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  std::string pending_;
};

}  // namespace hearth::models
