// Scaling and dropout for node features, dense or sparse.
#pragma once

#include <torch/types.h>

namespace example {

/// A sparse tensor like `x`, with other values.
inline at::Tensor with_values(const at::Tensor& x, const at::Tensor& values) {
  return at::_sparse_coo_tensor_unsafe(x.indices(), values, x.sizes(), x.options(),
                                       /*is_coalesced=*/true);
}

/// At most 10,000 rows, evenly spread, as float32.
inline at::Tensor sample_of_rows(const at::Tensor& x) {
  constexpr int64_t kRows = 10'000;
  return x.index_select(0, at::arange(0, x.size(0), x.size(0) / kRows + 1, at::kLong))
      .to(at::kFloat);
}

/// Scales each row's absolute values to a sum of 1.
inline at::Tensor normalize_rows(const at::Tensor& x) {
  if (!x.is_sparse()) return x / x.abs().sum(1, /*keepdim=*/true).clamp_min(1e-12);
  const at::Tensor rows = x.indices()[0];
  const at::Tensor sums = at::zeros(x.size(0)).index_add_(0, rows, x.values().abs());
  return with_values(x, x.values() / sums.clamp_min(1e-12).index_select(0, rows));
}

/// On the CPU, at::dropout spends most of an epoch drawing one random number for each element. This
/// draws 16 bits for each, which rounds `p` to 1 / 65,536.
inline at::Tensor dense_dropout(const at::Tensor& x, double p) {
  if (!x.is_cpu() || p < 0.001 || p > 0.999) return at::dropout(x, p, /*train=*/true);
  const at::Tensor bits =
      at::empty((x.numel() + 3) / 4, at::kLong).random_(INT64_MIN, std::optional<int64_t>());
  const at::Tensor draws = bits.view(at::kShort).narrow(0, 0, x.numel()).view(x.sizes());
  // Clamping is vectorised, where a comparison and `where` would branch on every element.
  const int64_t last_dropped = std::lround(p * 65536) - 32769;
  const at::Tensor kept = draws.clamp_(last_dropped, last_dropped + 1).sub_(last_dropped);
  return x * kept.to(x.scalar_type()).mul_(1 / (1 - p));
}

inline at::Tensor dropout(const at::Tensor& x, double p) {
  if (p == 0) return x;
  return x.is_sparse() ? with_values(x, dense_dropout(x.values(), p)) : dense_dropout(x, p);
}

}  // namespace example
