#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/detail/graph_layer.hpp>
#include <hearth/nn/gat_options.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/gat.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// A graph attention layer (Veličković et al., 2018) on the fused kernel. Its parameters have the
/// names and shapes of PyG's GATConv.
class HEARTH_API GATConvImpl : public torch::nn::Cloneable<GATConvImpl>, public Checkpointable {
 public:
  /// Makes a layer with the default options.
  GATConvImpl(int64_t in_channels, int64_t out_channels)
      : GATConvImpl(GATConvOptions(in_channels, out_channels)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit GATConvImpl(GATConvOptions layer_options) : options(std::move(layer_options)) {
    GATConvImpl::reset();
  }

  /// Returns [targets, heads * out_channels], or [targets, out_channels] with heads averaged.
  ///
  /// `edge_attr` is [E, edge_dim], and takes part in the scores. `edge_weight` is [E] or [E, 1],
  /// and scales the messages after the softmax. With `add_self_loops`, loops in the input give way
  /// to the added ones, which weigh 1.
  at::Tensor forward(const NodeFeatures& x, const Edges& edges, const at::Tensor& edge_attr = {},
                     const at::Tensor& edge_weight = {}) {
    return run(x, edges, edge_attr, edge_weight, /*with_attention=*/false).out;
  }

  /// Works like `forward`, for edges that have weights and no features.
  at::Tensor forward_weighted(const NodeFeatures& x, const Edges& edges,
                              const at::Tensor& edge_weight) {
    return forward(x, edges, /*edge_attr=*/{}, edge_weight);
  }

  /// Works like `forward`, with the attention weights, after dropout, and the edges that they
  /// belong to.
  GATOutput forward_with_attention(const NodeFeatures& x, const Edges& edges,
                                   const at::Tensor& edge_attr = {},
                                   const at::Tensor& edge_weight = {}) {
    return run(x, edges, edge_attr, edge_weight, /*with_attention=*/true);
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    hearth::detail::check_attention_options(kName, options);
    const int64_t width = options.heads() * options.out_channels();
    const int64_t out_width = options.concat() ? width : options.out_channels();
    const auto projection = [&](const char* name, int64_t in, int64_t out) {
      return register_module(name, hearth::detail::make_linear(in, out, /*bias=*/false));
    };
    const auto attention = [&](const char* name) {
      return register_parameter(name, torch::empty({1, options.heads(), options.out_channels()}));
    };
    if (options.in_channels_dst()) {
      lin_src = projection("lin_src", options.in_channels(), width);
      lin_dst = projection("lin_dst", dst_channels(), width);
    } else {
      lin = projection("lin", options.in_channels(), width);
    }
    att_src = attention("att_src");
    att_dst = attention("att_dst");
    if (const auto edge_dim = options.edge_dim()) {
      lin_edge = projection("lin_edge", *edge_dim, width);
      att_edge = attention("att_edge");
    }
    if (options.residual()) res = projection("res", dst_channels(), out_width);
    if (options.bias()) bias = register_parameter("bias", torch::empty({out_width}));
    reset_parameters();
  }

  /// Draws Glorot-uniform weights, and sets the bias to zero.
  void reset_parameters() {
    const at::NoGradGuard no_grad;
    for (const at::Tensor& parameter : parameters()) {
      if (parameter.dim() == 1) {
        parameter.zero_();
      } else {
        hearth::detail::glorot_uniform(parameter);
      }
    }
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::GATConv(" << options.in_channels() << ", " << options.out_channels()
           << ", heads=" << options.heads() << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  GATConvOptions options;
  /// It projects both sources and targets, and is empty with `in_channels_dst`.
  torch::nn::Linear lin{nullptr};
  /// It projects the sources, and is empty without `in_channels_dst`.
  torch::nn::Linear lin_src{nullptr};
  /// It projects the targets, and is empty without `in_channels_dst`.
  torch::nn::Linear lin_dst{nullptr};
  /// It projects the edges' features, and is empty without `edge_dim`.
  torch::nn::Linear lin_edge{nullptr};
  /// It projects the targets' input for `residual`, and is empty without that option.
  torch::nn::Linear res{nullptr};
  at::Tensor att_src;   ///< It turns a projected source into a score: [1, heads, out_channels].
  at::Tensor att_dst;   ///< It does the same for a projected target.
  at::Tensor att_edge;  ///< It does the same for an edge, and is undefined without `edge_dim`.
  at::Tensor bias;      ///< It is added to the result, and is undefined without the option `bias`.

 private:
  static constexpr const char* kName = "GATConv";

  [[nodiscard]] int64_t dst_channels() const { return hearth::detail::dst_channels(options); }

  GATOutput run(const NodeFeatures& x, const Edges& edges, const at::Tensor& edge_attr,
                const at::Tensor& edge_weight, bool with_attention) {
    auto [out, edge_index, attention] =
        checkpointed(&GATConvImpl::attend, x.src, x.dst, x.bipartite,
                     graphs_.resolve(kName, edges, x), edge_attr, edge_weight, with_attention);
    return {std::move(out), std::move(edge_index), std::move(attention)};
  }

  std::tuple<at::Tensor, at::Tensor, at::Tensor> attend(
      const at::Tensor& x_src, const at::Tensor& given_dst, bool is_pair, const Graph& graph,
      const at::Tensor& edge_attr, const at::Tensor& edge_weight, bool with_attention) {
    const hearth::detail::Sides sides(kName, x_src, given_dst, is_pair, graph, options, att_dst);
    const at::Tensor& x_dst = sides.dst;
    hearth::detail::PreparedEdges prepared{
        graph,
        hearth::detail::checked_edge_attr(
            kName, edge_attr, graph, options.edge_dim(),
            ", or pass weights to forward_weighted, or as edge_weight, the next argument"),
        hearth::detail::checked_edge_weight(kName, edge_weight, graph)};
    if (options.add_self_loops() && sides.takes_loops(kName))
      prepared = hearth::detail::with_self_loops(prepared, options.fill_value());

    const int64_t heads = options.heads();
    const bool shared = lin && sides.are_one;
    auto [features, score_src, score_dst] = hearth::detail::gat_project(
        x_src, (lin ? lin : lin_src)->weight, att_src, shared ? att_dst : at::Tensor());
    const at::Tensor messages = features.view({graph.num_src(), heads, options.out_channels()});
    if (!shared)
      score_dst = hearth::detail::project_scores(x_dst, (lin ? lin : lin_dst)->weight, att_dst);
    GATAggregateOptions aggregate{.negative_slope = options.negative_slope(),
                                  .dropout_p = is_training() ? options.dropout() : 0.0};
    if (edge_attr.defined()) {
      aggregate.edge_score =
          hearth::detail::project_scores(prepared.attr, lin_edge->weight, att_edge);
    }
    if (edge_weight.defined()) aggregate.edge_weight = prepared.weight.to(score_src.scalar_type());

    at::Tensor out;
    at::Tensor attention;
    if (with_attention) {
      std::tie(out, attention) =
          gat_aggregate_with_attention(messages, score_src, score_dst, prepared.graph, aggregate);
    } else {
      out = gat_aggregate(messages, score_src, score_dst, prepared.graph, aggregate);
    }
    out = hearth::detail::gat_finish(
        hearth::detail::join_heads(out, options.concat()),
        res ? hearth::detail::project_linear(x_dst, res->weight) : at::Tensor(), bias);
    return {out, prepared.graph.edge_index(), attention};
  }

  hearth::detail::GraphCache graphs_;
};

/// Holds a shared `GATConvImpl`, and takes the arguments of its constructors.
TORCH_MODULE(GATConv);

}  // namespace hearth::nn
