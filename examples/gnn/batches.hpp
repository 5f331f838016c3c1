// Gives the network its input: the whole graph at each step, or a sampled mini-batch.
#pragma once

#include "network.hpp"
#include "scaling.hpp"

namespace example {

struct Batch {
  Input input;
  at::Tensor rows;  ///< The logits that count. Undefined if all do.
  at::Tensor labels;

  [[nodiscard]] at::Tensor logits(Network& network) const {
    const at::Tensor all = network(input);
    return rows.defined() ? all.index_select(0, rows) : all;
  }
};

class Batches {
 public:
  /// `Prefetcher` pins and moves each tensor and graph of a tuple.
  using Parts = std::tuple<std::vector<hearth::Graph>, at::Tensor, at::Tensor, at::Tensor>;

  Batches(const hearth::data::NodeDataset& data, const Recipe& recipe, const Arguments& a,
          const hearth::HardwareManager& hw, const hearth::ProcessGroup& group)
      : data_(data),
        hw_(hw),
        graph_(data.edge_index, data.num_nodes()),
        scaler_(data.features, recipe, a.raw_features),
        sampling_{.fanout = a.fanout,
                  .with_edge_ids = data.edge_weight.defined(),
                  .plan_self_loops =
                      recipe.kind != LayerKind::Sage && recipe.kind != LayerKind::Transformer} {
    if (is_sampled()) {
      sampler_.emplace(graph_, data.train, sampling_,
                       hearth::ShardedSamplerOptions{.global_batch_size = a.batch,
                                                     .seed = a.seed,
                                                     .rank = group.rank(),
                                                     .world_size = group.world_size()});
    } else {
      const at::Tensor share = data.train.tensor_split(group.world_size())[group.rank()];
      whole_graph_ = {{std::vector(recipe.layers, graph_.to(hw.device())),
                       hw.prepare_data(scaler_(data.features)), hw.prepare_data(data.edge_weight)},
                      hw.prepare_data(share),
                      hw.prepare_data(data.labels.index_select(0, share))};
    }
  }

  [[nodiscard]] const FeatureScaler& scaler() const { return scaler_; }
  [[nodiscard]] bool is_sampled() const { return !sampling_.fanout.empty(); }
  [[nodiscard]] int64_t steps_per_epoch() const {
    return sampler_ ? sampler_->steps_per_epoch() : 1;
  }

  /// A function that gives this rank's batch of each step in turn, from `first` until before `end`.
  [[nodiscard]] std::function<Batch()> from_step(int64_t first, int64_t end) const {
    if (!sampler_) return [this] { return whole_graph_; };
    const auto loader =
        std::make_shared<hearth::Prefetcher<Parts>>(hw_, [this, step = first, end]() mutable {
          return step < end ? std::optional(parts_of(sampler_.value().sample(step++)))
                            : std::nullopt;
        });
    return [loader] { return joined(loader->next().value()); };
  }

  [[nodiscard]] const Input& whole_graph() const { return whole_graph_.input; }

  /// Every call draws the same neighbours, so that epochs can be compared.
  [[nodiscard]] Batch sampled_around(const at::Tensor& nodes) const {
    return joined(
        hw_.prepare_data(parts_of(hearth::sample_neighbors(graph_, nodes, sampling_, /*seed=*/0))));
  }

 private:
  [[nodiscard]] Parts parts_of(const hearth::SampledBatch& sampled) const {
    return {sampled.blocks, scaler_(data_.features.index_select(0, sampled.nodes)),
            sampled.edge_ids.defined() ? data_.edge_weight.index_select(0, sampled.edge_ids)
                                       : at::Tensor(),
            data_.labels.index_select(0, sampled.seed_nodes())};
  }

  static Batch joined(const Parts& parts) {
    const auto& [blocks, features, edge_weight, labels] = parts;
    return {{blocks, features, edge_weight}, {}, labels};
  }

  const hearth::data::NodeDataset& data_;
  const hearth::HardwareManager& hw_;
  hearth::Graph graph_;
  FeatureScaler scaler_;
  hearth::SampleNeighborsOptions sampling_;
  std::optional<hearth::NeighborSampler> sampler_;
  Batch whole_graph_;  ///< With this rank's share of the training nodes.
};

}  // namespace example
