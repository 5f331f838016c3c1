#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace hearth::nn {

/// The projections of a transformer block, by the names that Hugging Face's models give them.
inline constexpr std::array<std::string_view, 7> kProjectionNames{
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"};

/// Low-rank adaptation (Hu et al., 2021): a frozen weight W acts as `W + scale * B A`.
struct LoRAConfig {
  int64_t rank = 8;  ///< The number of A's rows and of B's columns. It is at least 1.
  double alpha = 8;  ///< It sets the adapters' strength through `scale`, and is positive.
  /// The share of each adapter's input that is dropped in training. It is below 1.
  double dropout = 0;
  /// The projections that get an adapter: any of `kProjectionNames`, and by default all.
  std::vector<std::string> targets = {kProjectionNames.begin(), kProjectionNames.end()};
  /// Divides `alpha` by the square root of the rank, as PEFT's `use_rslora` does.
  bool rank_stabilized = false;

  /// Returns `alpha / rank`, or with `rank_stabilized` `alpha / sqrt(rank)`.
  [[nodiscard]] double scale() const {
    return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
  }

  /// Returns whether `targets` holds exactly this name.
  [[nodiscard]] bool adapts(std::string_view projection) const {
    return std::ranges::find(targets, projection) != targets.end();
  }
};

}  // namespace hearth::nn
