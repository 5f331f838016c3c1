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
  int64_t rank = 8;
  double alpha = 8;
  /// On the input of each adapter, in training.
  double dropout = 0;
  /// Any of `kProjectionNames`. By default all.
  std::vector<std::string> targets = {kProjectionNames.begin(), kProjectionNames.end()};
  /// Divides `alpha` by the square root of the rank, as PEFT's `use_rslora` does.
  bool rank_stabilized = false;

  [[nodiscard]] double scale() const {
    return alpha / (rank_stabilized ? std::sqrt(rank) : static_cast<double>(rank));
  }

  [[nodiscard]] bool adapts(std::string_view projection) const {
    return std::ranges::find(targets, projection) != targets.end();
  }
};

}  // namespace hearth::nn
