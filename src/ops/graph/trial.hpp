// What the graph ops' first-use checks share.
#pragma once

#include <bit>

#include "ops/first_use.hpp"
#include "ops/graph/plan.hpp"

namespace hearth::detail {

/// Most edges start and end at node 3, a hub. The nodes after it have none.
struct TrialGraph {
  static constexpr int64_t kSources = 5;
  static constexpr int64_t kTargets = 6;
  static constexpr int64_t kEdges = 600;

  static std::vector<Tensor> plan(const TrialData& data) {
    return plan_graph(data.integers(8, {2, kEdges}).clamp_max_(3), kSources, kTargets);
  }
};

/// A group of lanes shares a row's channels, `per_load` to a lane. This gives a trial as wide a
/// group as the real call has.
inline int64_t trial_channels(int64_t channels, int64_t per_load) {
  constexpr uint64_t kMostLoads = 128;
  const auto loads = static_cast<int64_t>(
      std::bit_ceil(std::min(static_cast<uint64_t>(channels / per_load), kMostLoads)));
  // If the call loads single values, an odd count makes the trial do so too.
  return per_load > 1 || loads <= 2 ? loads * per_load : loads - 1;
}

}  // namespace hearth::detail
