// A node classifier made of any of the five graph layers, plain or in residual blocks.
#pragma once

#include <hearth/hearth.hpp>

#include "arguments.hpp"
#include "features.hpp"

namespace example {

/// What the network reads in one step: the whole graph, or a mini-batch.
struct Input {
  std::vector<hearth::Graph> graphs;  ///< One for each layer.
  at::Tensor features;                ///< Of the first graph's sources.
  at::Tensor edge_weight;             ///< Of the first graph's edges, or undefined.
};

/// One of the five layers, with `out` channels in all. Attention takes a weight as a feature.
class GraphLayerImpl : public torch::nn::Module {
 public:
  GraphLayerImpl(const Recipe& recipe, int64_t in, int64_t out, int64_t heads, bool weighted) {
    namespace nn = hearth::nn;
    const auto with_heads = [&](auto options) {
      return options.out_channels(out / heads)
          .heads(heads)
          .dropout(recipe.residual ? 0 : recipe.dropout)
          .edge_dim(weighted ? std::optional<int64_t>(1) : std::nullopt);
    };
    switch (recipe.kind) {
      case LayerKind::Gat: use(nn::GATConv(with_heads(nn::GATConvOptions(in, out)))); break;
      case LayerKind::Gatv2: use(nn::GATv2Conv(with_heads(nn::GATv2ConvOptions(in, out)))); break;
      case LayerKind::Transformer:
        use(nn::TransformerConv(with_heads(nn::TransformerConvOptions(in, out))));
        break;
      case LayerKind::Sage: use(nn::SAGEConv(in, out)); break;
      case LayerKind::Gcn: use(nn::GCNConv(in, out)); break;
    }
  }

  /// A later block's edges are the first ones of `edge_weight`.
  at::Tensor forward(const at::Tensor& x, const hearth::Graph& graph,
                     const at::Tensor& edge_weight) {
    return call_(x, graph,
                 edge_weight.defined() ? edge_weight.narrow(0, 0, graph.num_edges()) : edge_weight);
  }

 private:
  template <class Layer>
  void use(Layer layer) {
    register_module("conv", layer);
    call_ = [layer](const at::Tensor& x, const hearth::Graph& graph,
                    const at::Tensor& edge_weight) mutable {
      if constexpr (std::same_as<Layer, hearth::nn::SAGEConv>) {
        return layer(x, graph);
      } else {
        return layer(x, graph, edge_weight);
      }
    };
  }

  std::function<at::Tensor(const at::Tensor&, const hearth::Graph&, const at::Tensor&)> call_;
};
TORCH_MODULE(GraphLayer);

class NetworkImpl : public torch::nn::Module {
 public:
  NetworkImpl(const Recipe& recipe, int64_t features, int64_t classes, bool weighted)
      : recipe_(recipe) {
    const int64_t width = recipe.hidden;
    const auto add = [&](auto& list, const char* name, const auto& module) {
      list.emplace_back(register_module(name + std::to_string(list.size()), module));
    };
    for (int64_t k = 0; k < recipe.layers; ++k) {
      const bool reads_features = !recipe.residual && k == 0;
      const bool gives_logits = !recipe.residual && k == recipe.layers - 1;
      add(layers_, "layer",
          GraphLayer(recipe, reads_features ? features : width, gives_logits ? classes : width,
                     gives_logits ? 1 : recipe.heads, weighted));
      if (!recipe.residual) continue;
      add(norms_, "norm", hearth::nn::RMSNorm(at::IntArrayRef(width)));
      add(mixers_, "mixer", torch::nn::Linear(width, width));
    }
    if (!recipe.residual) return;
    embedding_ = register_module("embedding", torch::nn::Linear(features, width));
    add(norms_, "norm", hearth::nn::RMSNorm(at::IntArrayRef(width)));
    head_ = register_module("head", torch::nn::Linear(width, classes));
  }

  /// The logits of the last graph's targets.
  at::Tensor forward(const Input& input) {
    return recipe_.residual ? through_blocks(input) : through_layers(input);
  }

 private:
  at::Tensor through_layers(const Input& input) {
    at::Tensor x = input.features;
    for (size_t k = 0; k < layers_.size(); ++k) {
      if (k > 0) x = recipe_.has_attention() ? at::elu(x) : at::relu(x);
      x = layers_[k](drop(x), input.graphs[k], input.edge_weight);
    }
    return x;
  }

  /// The graph layer's own projection and the mixer make a two-layer MLP.
  at::Tensor through_blocks(const Input& input) {
    const at::Tensor& features = input.features;
    at::Tensor x = features.is_sparse() ? features.mm(embedding_->weight.t()) + embedding_->bias
                                        : embedding_(features);
    x = at::gelu(drop(x));
    for (size_t k = 0; k < layers_.size(); ++k) {
      const at::Tensor gathered = layers_[k](norms_[k](x), input.graphs[k], input.edge_weight);
      const at::Tensor mixed =
          hearth::mixed_linear(at::gelu(drop(gathered)), mixers_[k]->weight, mixers_[k]->bias);
      x = (x.size(0) == mixed.size(0) ? x : x.narrow(0, 0, mixed.size(0))) + drop(mixed);
    }
    return head_(norms_.back()(x));
  }

  [[nodiscard]] at::Tensor drop(const at::Tensor& x) const {
    return dropout(x, is_training() ? recipe_.dropout : 0);
  }

  Recipe recipe_;
  std::vector<GraphLayer> layers_;
  std::vector<hearth::nn::RMSNorm> norms_;
  std::vector<torch::nn::Linear> mixers_;
  torch::nn::Linear embedding_{nullptr};
  torch::nn::Linear head_{nullptr};
};
TORCH_MODULE(Network);

}  // namespace example
