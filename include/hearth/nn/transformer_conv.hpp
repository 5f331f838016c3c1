#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/detail/graph_layer.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/graph_attention.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// The options of `TransformerConv`. The names and defaults are those of PyG's TransformerConv.
struct TransformerConvOptions {
  /// Takes the two widths that have no default.
  TransformerConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// Takes the widths of the sources and of the targets, in that order, for bipartite input.
  TransformerConvOptions(std::pair<int64_t, int64_t> in_channels, int64_t out_channels)
      : in_channels_(in_channels.first),
        out_channels_(out_channels),
        in_channels_dst_(in_channels.second) {}

  /// The width of each source's features, and by default of each target's.
  TORCH_ARG(int64_t, in_channels);
  /// The width of each head's result.
  TORCH_ARG(int64_t, out_channels);
  /// The width of each target's features. By default it is `in_channels`.
  TORCH_ARG(std::optional<int64_t>, in_channels_dst) = std::nullopt;
  /// The number of attention heads, each of which weighs the edges in its own way.
  TORCH_ARG(int64_t, heads) = 1;
  /// Whether heads are concatenated, or else averaged.
  TORCH_ARG(bool, concat) = true;
  /// Mixes the root's term and the neighbours' with a learned gate. It needs `root_weight`.
  TORCH_ARG(bool, beta) = false;
  /// The share of the attention weights that is dropped in training, from 0 to 1.
  TORCH_ARG(double, dropout) = 0.0;
  /// The width of edge features. With it the layer needs them, and without it refuses them.
  TORCH_ARG(std::optional<int64_t>, edge_dim) = std::nullopt;
  /// Whether the projections of queries, keys and values, and `lin_skip`, have biases.
  TORCH_ARG(bool, bias) = true;
  /// Adds a projection of the targets' input, `lin_skip`. If off, that stays but is frozen.
  TORCH_ARG(bool, root_weight) = true;
};

/// A graph transformer layer (Shi et al., 2021) on the fused kernel. Its parameters have the names
/// and shapes of PyG's TransformerConv. It adds no loops.
class HEARTH_API TransformerConvImpl : public torch::nn::Cloneable<TransformerConvImpl>,
                                       public Checkpointable {
 public:
  /// Makes a layer with the default options.
  TransformerConvImpl(int64_t in_channels, int64_t out_channels)
      : TransformerConvImpl(TransformerConvOptions(in_channels, out_channels)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit TransformerConvImpl(TransformerConvOptions layer_options) : options(layer_options) {
    TransformerConvImpl::reset();
  }

  /// Returns [targets, heads * out_channels], or [targets, out_channels] with heads averaged.
  /// `edge_attr` is [E, edge_dim]. Its projection is added to the keys and the values.
  at::Tensor forward(const NodeFeatures& x, const Edges& edges, const at::Tensor& edge_attr = {}) {
    return run(x, edges, edge_attr, /*with_attention=*/false).out;
  }

  /// Works like `forward`, with the attention weights, before dropout, and the edges that they
  /// belong to.
  GATOutput forward_with_attention(const NodeFeatures& x, const Edges& edges,
                                   const at::Tensor& edge_attr = {}) {
    return run(x, edges, edge_attr, /*with_attention=*/true);
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    hearth::detail::check_attention_options(kName, options);
    const auto linear = [&](const char* name, int64_t in, int64_t out, bool bias) {
      return register_module(name, hearth::detail::make_linear(in, out, bias));
    };
    const int64_t dst_channels = hearth::detail::dst_channels(options);
    const int64_t width = options.heads() * options.out_channels();
    const int64_t out_width = options.concat() ? width : options.out_channels();
    lin_key = linear("lin_key", options.in_channels(), width, options.bias());
    lin_query = linear("lin_query", dst_channels, width, options.bias());
    lin_value = linear("lin_value", options.in_channels(), width, options.bias());
    if (const auto edge_dim = options.edge_dim())
      lin_edge = linear("lin_edge", *edge_dim, width, /*bias=*/false);
    lin_skip = linear("lin_skip", dst_channels, out_width, options.bias());
    freeze_unused_skip();
    if (options.beta() && options.root_weight())
      lin_beta = linear("lin_beta", 3 * out_width, 1, /*bias=*/false);
  }

  /// Returns a deep copy. Unlike LibTorch's `clone`, it keeps an unused `lin_skip` frozen.
  std::shared_ptr<Module> clone(const std::optional<c10::Device>& device = {}) const override {
    auto copy = Cloneable::clone(device);
    copy->as<TransformerConvImpl>()->freeze_unused_skip();
    return copy;
  }

  /// Draws each projection's values anew, as `torch::nn::Linear` does.
  void reset_parameters() {
    for (const auto& layer : children()) layer->as<torch::nn::Linear>()->reset_parameters();
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::TransformerConv(" << options.in_channels() << ", "
           << options.out_channels() << ", heads=" << options.heads() << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  TransformerConvOptions options;
  torch::nn::Linear lin_key{nullptr};    ///< It makes the keys from the sources.
  torch::nn::Linear lin_query{nullptr};  ///< It makes the queries from the targets.
  torch::nn::Linear lin_value{nullptr};  ///< It makes the values from the sources.
  /// It projects the edges' features, and is empty without `edge_dim`.
  torch::nn::Linear lin_edge{nullptr};
  torch::nn::Linear lin_skip{nullptr};  ///< It projects the targets' own input, for `root_weight`.
  /// It makes the gate, and is empty unless `beta` and `root_weight` are both on.
  torch::nn::Linear lin_beta{nullptr};

 private:
  static constexpr const char* kName = "TransformerConv";

  GATOutput run(const NodeFeatures& x, const Edges& edges, const at::Tensor& edge_attr,
                bool with_attention) {
    auto [out, edge_index, attention] =
        checkpointed(&TransformerConvImpl::attend, x.src, x.dst, x.bipartite,
                     graphs_.resolve(kName, edges, x), edge_attr, with_attention);
    return {std::move(out), std::move(edge_index), std::move(attention)};
  }

  std::tuple<at::Tensor, at::Tensor, at::Tensor> attend(const at::Tensor& x_src,
                                                        const at::Tensor& x_dst, bool is_pair,
                                                        const Graph& graph,
                                                        const at::Tensor& edge_attr,
                                                        bool with_attention) {
    const hearth::detail::Sides sides(kName, x_src, x_dst, is_pair, graph, options,
                                      lin_key->weight);
    const at::Tensor attr =
        hearth::detail::checked_edge_attr(kName, edge_attr, graph, options.edge_dim());
    TORCH_CHECK(attr.defined() || !lin_edge, kName,
                ": the layer was built with edge_dim, but no edge_attr was given");

    enum : uint8_t { Key, Value, Query, Root };
    std::vector of_targets{lin_query};
    if (options.root_weight()) of_targets.push_back(lin_skip);
    const std::vector<at::Tensor> projected = sides.project({lin_key, lin_value}, of_targets);
    const auto by_head = [&](size_t which) {
      return projected[which].unflatten(1, {options.heads(), options.out_channels()});
    };
    const GraphAttentionOutput result =
        transformer_aggregate(by_head(Query), by_head(Key), by_head(Value), graph,
                              {.edge_attr = hearth::detail::in_full_precision(attr, projected[Key]),
                               .edge_projection = lin_edge ? lin_edge->weight : at::Tensor(),
                               .dropout_p = is_training() ? options.dropout() : 0.0,
                               .with_attention = with_attention});
    const at::Tensor neighbors = hearth::detail::join_heads(result.out, options.concat());
    // Backward reads the aggregation's own result, so the caller gets a copy.
    const at::Tensor out =
        options.root_weight() ? add_root(neighbors, projected[Root]) : neighbors.clone();
    return {out, graph.edge_index(), result.attention};
  }

  void freeze_unused_skip() {
    for (const at::Tensor& parameter : lin_skip->parameters())
      parameter.requires_grad_(options.root_weight());
  }

  /// It may change `root`.
  [[nodiscard]] at::Tensor add_root(const at::Tensor& neighbors, const at::Tensor& root) const {
    if (!lin_beta) return root.add_(neighbors);
    // The gate reads [neighbors, root, neighbors - root], which is linear in the first two.
    const at::Tensor parts = lin_beta->weight.view({3, -1, 1});
    const at::Tensor gate =
        neighbors.mm(parts[0].add(parts[2])).add(root.mm(parts[1].sub(parts[2]))).sigmoid();
    return neighbors.lerp(root, gate);
  }

  hearth::detail::GraphCache graphs_;
};

/// Holds a shared `TransformerConvImpl`, and takes the arguments of its constructors.
TORCH_MODULE(TransformerConv);

}  // namespace hearth::nn
