// Brings a graph's features and weights to sizes that a network can learn from.
#pragma once

#include <fmt/format.h>

#include "network.hpp"

namespace example {

/// Word counts get rows that sum to 1, and other features get columns of mean 0 and variance 1. It
/// reads only a sample of the rows, since the features may be larger than memory.
class FeatureScaler {
 public:
  FeatureScaler(const at::Tensor& features, const Recipe& recipe, bool raw) {
    constexpr double kDenseShare = 0.1;
    if (raw) return;
    const at::Tensor sample = sample_of_rows(features);
    const at::Tensor values = sample.is_sparse() ? sample._values() : sample;
    if (values.count_nonzero().item<double>() < kDenseShare * static_cast<double>(sample.numel())) {
      by_row_ = !recipe.residual;  // Residual blocks have norms of their own.
      return;
    }
    const auto [deviation, mean] = at::std_mean(sample.to_dense(), 0, /*unbiased=*/false);
    mean_ = mean;
    deviation_ = deviation.masked_fill(deviation == 0, 1);
  }

  [[nodiscard]] at::Tensor operator()(const at::Tensor& rows) const {
    const at::Tensor x = rows.is_sparse() ? rows.coalesce() : rows.to(at::kFloat);
    if (mean_.defined()) return x.to_dense().sub(mean_).div_(deviation_);
    return by_row_ ? normalize_rows(x) : x;
  }

  [[nodiscard]] const char* description() const {
    if (mean_.defined()) return "Features get columns of mean 0 and variance 1";
    return by_row_ ? "Features get rows that sum to 1" : "Features stay as they are";
  }

 private:
  bool by_row_ = false;
  at::Tensor mean_;
  at::Tensor deviation_;
};

/// GraphSAGE takes no weights, and GCN would need the whole graph's weighted degrees in each block.
/// For the attention layers they are a feature.
inline void prepare_edge_weights(hearth::data::NodeDataset& data, const Recipe& recipe,
                                 const Arguments& a, std::ostream& notes) {
  at::Tensor& weights = data.edge_weight;
  if (!weights.defined() || weights.numel() == 0) return;
  if (recipe.has_attention()) {
    const auto size = weights.to(at::kDouble).square_().mean().sqrt().item<double>();
    if (a.raw_features || size == 0) return;
    weights = weights / size;
    notes << fmt::format("The edges' weights are a feature, divided by {:.3g}\n", size);
  } else if (recipe.kind == LayerKind::Gcn && a.fanout.empty()) {
    const auto least = weights.min().item<double>();
    TORCH_CHECK(least >= 0, "an edge has the weight ", least,
                ", and gcn takes no negative ones; --columns weight= leaves the weights out");
  } else {
    notes << "The edges' weights are not used: sage takes none, and gcn none with --fanout.\n";
    weights.reset();
  }
}

}  // namespace example
