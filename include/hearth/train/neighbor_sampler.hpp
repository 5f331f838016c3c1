#pragma once

#include <hearth/ops/sampling.hpp>
#include <hearth/train/sharded_sampler.hpp>

namespace hearth {

/// Gives each step's mini-batch of a large graph. That follows from the seed and the step's number
/// alone, so a resumed run gets the same batches, and any number of threads may ask at once.
///
/// An epoch holds each seed node once. The ranks of a step get different ones, as from
/// `ShardedSampler`. A rank's share can be empty, and its blocks then have no nodes.
class NeighborSampler {
 public:
  /// `graph` is on the CPU, and `seed_nodes` holds the distinct ids of the nodes to train on.
  NeighborSampler(Graph graph, const at::Tensor& seed_nodes, SampleNeighborsOptions sampling,
                  const ShardedSamplerOptions& batching)
      : graph_(std::move(graph)),
        seed_nodes_(
            detail::checked_seed_nodes("NeighborSampler", graph_, seed_nodes, sampling.fanout)),
        sampling_(std::move(sampling)),
        seed_(batching.seed),
        batches_(count_of(seed_nodes_), batching) {}

  /// Returns how many steps it takes to use each seed node once. It is the same on all ranks.
  [[nodiscard]] int64_t steps_per_epoch() const { return batches_.steps_per_epoch(); }

  /// Returns this rank's batch for a step, counted from 0 across epochs.
  [[nodiscard]] SampledBatch sample(int64_t step) const {
    return sample_neighbors(graph_, seed_nodes_.index_select(0, batches_.indices(step)), sampling_,
                            detail::derived_seed(seed_, static_cast<uint64_t>(step)));
  }

 private:
  static int64_t count_of(const at::Tensor& seed_nodes) {
    TORCH_CHECK(seed_nodes.numel() > 0,
                "NeighborSampler: seed_nodes is empty; expected at least one");
    return seed_nodes.numel();
  }

  Graph graph_;
  at::Tensor seed_nodes_;
  SampleNeighborsOptions sampling_;
  uint64_t seed_;
  ShardedSampler batches_;
};

}  // namespace hearth
