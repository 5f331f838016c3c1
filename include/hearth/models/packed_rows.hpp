// Documents of token ids, packed into rows for a causal language model.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>
#include <vector>

namespace hearth::models {

/// A run of tokens. All but the last are inputs, so it takes `ids.size() - 1` places in a row.
struct TokenDocument {
  std::vector<int64_t> ids = {};
  /// The loss covers the tokens from this index on. Those before it, such as a prompt, are only
  /// read.
  int64_t first_target = 1;

  auto operator<=>(const TokenDocument&) const = default;
};

/// The arguments of `CausalLM::loss`: int64 [B, L] on the CPU, where L is the longest row's length.
struct TokenBatch {
  at::Tensor ids = {};
  /// The token after each id, or `kIgnoredTarget` within a prompt and in the padding.
  at::Tensor targets = {};
  /// Each token's document. Undefined if no row has several, since the causal mask is then enough.
  at::Tensor documents = {};
  /// The targets that are not ignored. Pass it to `TrainStep` as the call's weight.
  int64_t target_count = 0;
};

/// Whole documents in rows of at most `context` tokens, packed by best-fit decreasing.
class HEARTH_API PackedRows {
 public:
  PackedRows() = default;
  /// Throws if a document has no target, or does not fit a row.
  PackedRows(std::vector<TokenDocument> documents, int64_t context);

  [[nodiscard]] int64_t size() const { return std::ssize(rows_); }
  [[nodiscard]] const std::vector<TokenDocument>& row(int64_t index) const;

  /// `rows` holds indices, as from a `ShardedSampler`. It may be empty.
  [[nodiscard]] TokenBatch batch(const at::Tensor& rows) const;

  /// Of all rows together.
  [[nodiscard]] int64_t target_count() const { return target_count_; }
  /// For a check against a model's vocabulary. -1 without rows.
  [[nodiscard]] int64_t largest_id() const { return largest_id_; }
  /// A checksum of the rows, the same on every machine, by which a resumed run knows its data.
  [[nodiscard]] uint64_t fingerprint() const;

 private:
  std::vector<std::vector<TokenDocument>> rows_;
  int64_t target_count_ = 0;
  int64_t largest_id_ = -1;
};

}  // namespace hearth::models
