// Documents of token ids, packed into rows for a causal language model.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>
#include <vector>

namespace hearth::models {

/// A run of tokens. All but the last are inputs, so it takes `ids.size() - 1` places in a row.
struct TokenDocument {
  /// The tokens in their order, with any that begin or end the text.
  std::vector<int64_t> ids = {};
  /// The loss covers the tokens from this index on. Those before it, such as a prompt, are only
  /// read.
  int64_t first_target = 1;

  /// Orders documents by `ids`, and then by `first_target`.
  auto operator<=>(const TokenDocument&) const = default;
};

/// The arguments of `CausalLM::loss`: int64 [B, L] on the CPU, where L is the longest row's length.
struct TokenBatch {
  at::Tensor ids = {};  ///< The input tokens. Shorter rows are padded at the end.
  /// The token after each id, or `kIgnoredTarget` within a prompt and in the padding.
  at::Tensor targets = {};
  /// Each token's document. Undefined if no row has several, since the causal mask is then enough.
  at::Tensor documents = {};
  /// The number of targets that are not ignored. Pass it to `TrainStep` as the call's weight.
  int64_t target_count = 0;
};

/// Whole documents in rows of at most `context` tokens, packed by best-fit decreasing.
class HEARTH_API PackedRows {
 public:
  /// Holds no rows.
  PackedRows() = default;
  /// Throws if a document has no target, or does not fit a row.
  PackedRows(std::vector<TokenDocument> documents, int64_t context);

  /// Returns the number of rows, which is the number of samples for a `ShardedSampler`.
  [[nodiscard]] int64_t size() const { return std::ssize(rows_); }
  /// Returns the documents of one row. Throws unless `index` is from 0 to `size() - 1`.
  [[nodiscard]] const std::vector<TokenDocument>& row(int64_t index) const;

  /// Joins rows into a batch. `rows` holds int64 indices on the CPU, as from a `ShardedSampler`,
  /// and may be empty.
  [[nodiscard]] TokenBatch batch(const at::Tensor& rows) const;

  /// Returns the number of targets that the loss covers, in all rows together.
  [[nodiscard]] int64_t target_count() const { return target_count_; }
  /// Returns the largest token id, for a check against a model's vocabulary. It is -1 without rows.
  [[nodiscard]] int64_t largest_id() const { return largest_id_; }
  /// Returns a checksum of the rows, the same on every machine, by which a resumed run knows its
  /// data.
  [[nodiscard]] uint64_t fingerprint() const;

 private:
  std::vector<std::vector<TokenDocument>> rows_;
  int64_t target_count_ = 0;
  int64_t largest_id_ = -1;
};

}  // namespace hearth::models
