// The flags of train_gnn, and the recipe that follows from them and from the graph.
#pragma once

#include <hearth/data/graph_files.hpp>
#include <hearth/ops/sampling.hpp>
#include <torch/types.h>

#include <numeric>
#include <sstream>

#include "common/data_flags.hpp"
#include "common/run_flags.hpp"

namespace example {

enum class LayerKind : uint8_t { Gat, Gatv2, Transformer, Sage, Gcn };

inline const std::map<std::string, LayerKind> kLayerKinds{{"gat", LayerKind::Gat},
                                                          {"gatv2", LayerKind::Gatv2},
                                                          {"transformer", LayerKind::Transformer},
                                                          {"sage", LayerKind::Sage},
                                                          {"gcn", LayerKind::Gcn}};

struct Arguments : RunFlags {
  std::optional<std::string> data;
  hearth::data::NodeDatasetOptions reading;
  std::string model;
  std::vector<int64_t> fanout;  ///< Empty for the whole graph.
  int64_t batch = 1024;
  uint64_t seed = 0;
  int64_t hidden = 64;
  bool raw_features = false;
  // What is not given comes from the recipe.
  std::optional<bool> residual;
  std::optional<int64_t> epochs;
  std::optional<int64_t> layers;
  std::optional<int64_t> heads;
  std::optional<double> dropout;
  std::optional<double> learning_rate;
  std::optional<double> weight_decay;
};

struct Recipe {
  LayerKind kind;
  bool residual;
  int64_t layers;
  int64_t hidden;
  int64_t heads;
  double dropout;
  double learning_rate;
  double weight_decay;
  int64_t steps;  ///< Without --epochs, a run takes about this many.

  [[nodiscard]] bool has_attention() const {
    return kind != LayerKind::Sage && kind != LayerKind::Gcn;
  }
};

/// Two plain layers are best where labels are few and neighbours tend to share them. Elsewhere
/// deeper residual blocks are (Platonov et al., 2023). This reads only the training labels.
inline bool suits_residual_blocks(const hearth::data::NodeDataset& data) {
  constexpr int64_t kManyLabels = 2000;
  constexpr int64_t kEnoughEdges = 20;
  constexpr double kLowHomophily = 0.3;
  if (data.train.numel() >= kManyLabels) return true;
  const at::Tensor known =
      at::full_like(data.labels, -1).index_put_({data.train}, data.labels.index({data.train}));
  const at::Tensor ends = known.index({data.edge_index});
  const at::Tensor is_between_labels =
      ends.ge(0).all(0) & data.edge_index[0].ne(data.edge_index[1]);
  const at::Tensor pairs = ends.index({at::indexing::Slice(), is_between_labels});
  if (pairs.size(1) < kEnoughEdges) return false;
  // Adjusted homophily: how much more often the two ends agree than they would by chance.
  const auto agreeing = pairs[0].eq(pairs[1]).to(at::kDouble).mean().item<double>();
  const auto by_chance = (pairs.flatten().bincount() / pairs.numel()).square().sum().item<double>();
  return agreeing - by_chance < kLowHomophily * (1 - by_chance);
}

/// What can be refused before the graph is read.
inline void check_arguments(const Arguments& a) {
  TORCH_CHECK(!std::isnan(a.dropout.value_or(0)), "--dropout is nan; expected 0 to 1");
  const int64_t hops = std::ssize(a.fanout);
  TORCH_CHECK(hops == 0 || a.layers.value_or(hops) == hops, "--layers is ", a.layers.value_or(0),
              ", but --fanout has ", hops, " numbers, one for each layer");
}

inline Recipe recipe_for(const Arguments& a, const hearth::data::NodeDataset& data) {
  const bool residual = a.residual ? *a.residual : suits_residual_blocks(data);
  const int64_t hops = std::ssize(a.fanout);
  const Recipe recipe{.kind = kLayerKinds.at(a.model),
                      .residual = residual,
                      .layers = hops > 0 ? hops : a.layers.value_or(residual ? 6 : 2),
                      .hidden = a.hidden,
                      .heads = a.heads.value_or(std::gcd<int64_t>(a.hidden, residual ? 4 : 8)),
                      .dropout = a.dropout.value_or(residual ? 0.2 : 0.6),
                      .learning_rate = a.learning_rate.value_or(residual ? 0.003 : 0.01),
                      .weight_decay = a.weight_decay.value_or(residual ? 0 : 5e-4),
                      .steps = residual ? 400 : 300};
  TORCH_CHECK(!recipe.has_attention() || recipe.hidden % recipe.heads == 0, "--hidden is ",
              recipe.hidden, ", which ", recipe.heads, " heads cannot share evenly");
  return recipe;
}

/// CLI11's own lists pass over an empty item, which here would silently drop a layer.
inline std::vector<int64_t> parse_fanout(const std::string& list) {
  std::vector<int64_t> fanout;
  std::istringstream items(list + ',');
  for (std::string item; std::getline(items, item, ',');) {
    std::istringstream number(item);
    int64_t& count = fanout.emplace_back();
    if (!(number >> count) || !(number >> std::ws).eof() ||
        (count < 1 && count != hearth::kAllNeighbors))
      throw CLI::ValidationError(
          "--fanout",
          "'" + item + "' is no fan-out; expected at least 1, or -1 for all neighbours");
  }
  return fanout;
}

inline void add_options(CLI::App& app, Arguments& a) {
  app.add_option("--data", a.data,
                 "A folder with edges.csv, nodes.csv, and features.mtx, .npy or .csv; without it "
                 "a graph is generated");
  app.add_option("--model", a.model, "The kind of layer")
      ->required()
      ->check(CLI::IsMember(kLayerKinds));
  auto* fanout = app.add_option_function<std::string>(
      "--fanout", [&](const std::string& list) { a.fanout = parse_fanout(list); },
      "Train on mini-batches, with this many neighbours in each hop, as in 10,10. It sets the "
      "depth");
  app.add_option("--batch", a.batch, "Training nodes in a step, of all ranks together")
      ->check(kPositive)
      ->needs(fanout);
  app.add_option("--epochs", a.epochs, "By default, enough for some hundreds of steps")
      ->check(kPositive);
  app.add_option("--seed", a.seed, "Of the weights, the dropout and the samples");
  // CLI11 2.1 gives an optional a value as soon as a flag is bound to it.
  app.add_flag_function(
      "--residual,!--no-residual", [&a](int64_t count) { a.residual = count > 0; },
      "Pre-norm residual blocks, or plain layers. By default plain where labels are few "
      "and neighbours share them");
  app.add_option("--layers", a.layers, "2 plain layers or 6 blocks by default")
      ->check(CLI::Range(1, 1000));
  app.add_option("--hidden", a.hidden, "Channels, of all heads together")->check(kPositive);
  app.add_option("--heads", a.heads, "Of an attention layer; 8, or 4 in blocks")->check(kPositive);
  app.add_option("--dropout", a.dropout, "0.6, or 0.2 in blocks")->check(CLI::Range(0.0, 1.0));
  app.add_option("--lr", a.learning_rate, "Adam's learning rate; 0.01, or 0.003 in blocks");
  app.add_option("--weight-decay", a.weight_decay, "The L2 penalty; 5e-4, or 0 in blocks");
  app.add_flag("--raw-features", a.raw_features, "Don't scale the features or the weights");
  add_graph_flags(app, a.reading);
  add_run_flags(app, a);
}

}  // namespace example
