#pragma once

#include <torch/types.h>

#include <cmath>

namespace example {

/// The chance that a node of class 1 scores above one of class 0, where a tie counts half. NaN
/// unless both classes occur.
inline double roc_auc(const at::Tensor& scores, const at::Tensor& labels) {
  const at::Tensor positives = scores.masked_select(labels == 1);
  const at::Tensor negatives = std::get<0>(scores.masked_select(labels == 0).sort());
  const at::Tensor below = at::searchsorted(negatives, positives);
  const at::Tensor not_above =
      at::searchsorted(negatives, positives, /*out_int32=*/false, /*right=*/true);
  return (below + not_above).to(at::kDouble).mean().item<double>() /
         (2 * static_cast<double>(negatives.numel()));
}

/// How well the nodes of one split are classified.
struct Scores {
  static Scores of(const at::Tensor& logits, const at::Tensor& labels) {
    return {at::cross_entropy_loss(logits, labels).item<double>(),
            logits.argmax(1).eq(labels).to(at::kDouble).mean().item<double>(),
            logits.size(1) == 2 ? roc_auc(logits.select(1, 1) - logits.select(1, 0), labels) : NAN};
  }

  /// By ROC AUC where there is one and otherwise by accuracy, and then by loss.
  [[nodiscard]] bool beats(const Scores& other) const {
    const auto rank = [](const Scores& s) {
      return std::pair(std::isnan(s.auc) ? s.accuracy : s.auc, -s.loss);
    };
    return std::isfinite(loss) && rank(*this) > rank(other);
  }

  double loss = std::numeric_limits<double>::max();
  double accuracy = 0;
  double auc = 0;
};

}  // namespace example
