#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/detail/graph_layer.hpp>
#include <hearth/nn/gat_options.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/graph_attention.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// A GATv2 layer (Brody, Alon and Yahav, 2022) on the fused kernel. Its parameters have the names
/// and shapes of PyG's GATv2Conv.
class HEARTH_API GATv2ConvImpl : public torch::nn::Cloneable<GATv2ConvImpl>, public Checkpointable {
 public:
  /// Makes a layer with the default options.
  GATv2ConvImpl(int64_t in_channels, int64_t out_channels)
      : GATv2ConvImpl(GATv2ConvOptions(in_channels, out_channels)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit GATv2ConvImpl(GATv2ConvOptions layer_options) : options(std::move(layer_options)) {
    GATv2ConvImpl::reset();
  }

  /// Returns [targets, heads * out_channels], or [targets, out_channels] with heads averaged.
  /// `edge_attr` is [E, edge_dim]. It takes part in the scores.
  at::Tensor forward(const NodeFeatures& x, const Edges& edges, const at::Tensor& edge_attr = {}) {
    return run(x, edges, edge_attr, /*with_attention=*/false).out;
  }

  /// Works like `forward`, with the attention weights, after dropout, and the edges that they
  /// belong to.
  GATOutput forward_with_attention(const NodeFeatures& x, const Edges& edges,
                                   const at::Tensor& edge_attr = {}) {
    return run(x, edges, edge_attr, /*with_attention=*/true);
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    using hearth::detail::make_linear;
    hearth::detail::check_attention_options(kName, options);
    const int64_t dst_channels = hearth::detail::dst_channels(options);
    TORCH_CHECK(!options.share_weights() || dst_channels == options.in_channels(), kName,
                ": share_weights needs sources and targets of one width, not ",
                options.in_channels(), " and ", dst_channels);
    const int64_t width = options.heads() * options.out_channels();
    const int64_t out_width = options.concat() ? width : options.out_channels();
    lin_l = register_module("lin_l", make_linear(options.in_channels(), width, options.bias()));
    lin_r = options.share_weights()
                ? lin_l
                : torch::nn::Linear(
                      register_module("lin_r", make_linear(dst_channels, width, options.bias())));
    att = register_parameter("att", torch::empty({1, options.heads(), options.out_channels()}));
    if (const auto edge_dim = options.edge_dim())
      lin_edge = register_module("lin_edge", make_linear(*edge_dim, width, /*bias=*/false));
    if (options.residual())
      res = register_module("res", make_linear(dst_channels, out_width, /*bias=*/false));
    if (options.bias()) bias = register_parameter("bias", torch::empty({out_width}));
    reset_parameters();
  }

  /// Draws Glorot-uniform weights and the projections' usual biases, and sets `bias` to zero.
  void reset_parameters() {
    const at::NoGradGuard no_grad;
    lin_l->reset_parameters();
    lin_r->reset_parameters();
    for (const at::Tensor& parameter : parameters()) {
      if (parameter.dim() > 1) hearth::detail::glorot_uniform(parameter);
    }
    if (bias.defined()) bias.zero_();
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::GATv2Conv(" << options.in_channels() << ", " << options.out_channels()
           << ", heads=" << options.heads() << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  GATv2ConvOptions options;
  torch::nn::Linear lin_l{nullptr};  ///< It projects the sources.
  /// It projects the targets. With `share_weights` it is `lin_l`.
  torch::nn::Linear lin_r{nullptr};
  /// It projects the edges' features, and is empty without `edge_dim`.
  torch::nn::Linear lin_edge{nullptr};
  /// It projects the targets' input for `residual`, and is empty without that option.
  torch::nn::Linear res{nullptr};
  at::Tensor att;   ///< It turns the leaky ReLU's result into a score: [1, heads, out_channels].
  at::Tensor bias;  ///< It is added to the result, and is undefined without the option `bias`.

 private:
  static constexpr const char* kName = "GATv2Conv";

  GATOutput run(const NodeFeatures& x, const Edges& edges, const at::Tensor& edge_attr,
                bool with_attention) {
    auto [out, edge_index, attention] =
        checkpointed(&GATv2ConvImpl::attend, x.src, x.dst, x.bipartite,
                     graphs_.resolve(kName, edges, x), edge_attr, with_attention);
    return {std::move(out), std::move(edge_index), std::move(attention)};
  }

  std::tuple<at::Tensor, at::Tensor, at::Tensor> attend(const at::Tensor& x_src,
                                                        const at::Tensor& x_dst, bool is_pair,
                                                        const Graph& graph,
                                                        const at::Tensor& edge_attr,
                                                        bool with_attention) {
    const hearth::detail::Sides sides(kName, x_src, x_dst, is_pair, graph, options, att);
    hearth::detail::PreparedEdges edges{
        graph, hearth::detail::checked_edge_attr(kName, edge_attr, graph, options.edge_dim()), {}};
    if (options.add_self_loops() && sides.takes_loops(kName))
      edges = hearth::detail::with_self_loops(edges, options.fill_value());

    const bool projects_once = options.share_weights() && sides.are_one;
    std::vector<torch::nn::Linear> of_targets;
    if (!projects_once) of_targets.push_back(lin_r);
    if (res) of_targets.push_back(res);
    const std::vector<at::Tensor> projected = sides.project({lin_l}, of_targets);
    const std::array head_shape{options.heads(), options.out_channels()};
    const at::Tensor sources = projected[0].unflatten(1, head_shape);
    const at::Tensor targets = projects_once ? sources : projected[1].unflatten(1, head_shape);
    const GraphAttentionOutput result =
        gatv2_aggregate(sources, targets, att.squeeze(0), edges.graph,
                        {.edge_attr = hearth::detail::in_full_precision(edges.attr, sources),
                         .edge_projection = edges.attr.defined() ? lin_edge->weight : at::Tensor(),
                         .negative_slope = options.negative_slope(),
                         .dropout_p = is_training() ? options.dropout() : 0.0,
                         .with_attention = with_attention});
    const at::Tensor out =
        hearth::detail::gat_finish(hearth::detail::join_heads(result.out, options.concat()),
                                   res ? projected.back() : at::Tensor(), bias);
    return {out, edges.graph.edge_index(), result.attention};
  }

  hearth::detail::GraphCache graphs_;
};

/// Holds a shared `GATv2ConvImpl`, and takes the arguments of its constructors.
TORCH_MODULE(GATv2Conv);

}  // namespace hearth::nn
