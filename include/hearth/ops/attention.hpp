// Attention whose time and memory follow the entries that its mask keeps.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>
#include <hearth/ops/attention_mask.hpp>

#include <optional>

namespace hearth {

/// The options of `sparse_attention`.
struct AttentionOptions {
  /// It is added to the scores. It broadcasts to [B, H, Lq, Lk], and may be float32 beside half
  /// precision.
  at::Tensor bias = {};
  std::optional<double> scale = {};  ///< The factor on the scores. By default it is 1 / sqrt(D).
  /// The share of the probabilities that is dropped. Pass 0 for evaluation.
  double dropout_p = 0.0;
};

/// Returns `dropout(softmax(scale * q kᵀ + bias)) v` over the keys that `mask` keeps.
///
/// `q` and the result are [B, H, Lq, D], and `k` and `v` are [B, Hkv, Lk, D], where Hkv divides H
/// and neighbouring query heads share a key head (grouped-query attention). A query with no key
/// gives zeros. Transposed views of [B, L, H, D] tensors are read without a copy, and the result
/// then has that memory order too. Backward reads the result, so don't change it in place.
HEARTH_API at::Tensor sparse_attention(const at::Tensor& q, const at::Tensor& k,
                                       const at::Tensor& v, const AttentionMask& mask = {},
                                       const AttentionOptions& options = {});

}  // namespace hearth
