#pragma once

#include <hearth/nn/detail/gat_edges.hpp>
#include <hearth/nn/gat_options.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/detail/gat_projection.hpp>
#include <hearth/ops/gat.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/pimpl.h>

#include <cmath>

namespace hearth::nn {

/// A graph attention layer (Veličković et al., 2018) on the fused kernel. Its parameters have the
/// names and shapes of PyG's GATConv.
class GATConvImpl : public torch::nn::Cloneable<GATConvImpl>, public Checkpointable {
 public:
  GATConvImpl(int64_t in_channels, int64_t out_channels)
      : GATConvImpl(GATConvOptions(in_channels, out_channels)) {}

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

  /// As `forward`, for edges that have weights and no features.
  at::Tensor forward_weighted(const NodeFeatures& x, const Edges& edges,
                              const at::Tensor& edge_weight) {
    return forward(x, edges, /*edge_attr=*/{}, edge_weight);
  }

  /// As `forward`, with the attention weights and the edges that they belong to.
  GATOutput forward_with_attention(const NodeFeatures& x, const Edges& edges,
                                   const at::Tensor& edge_attr = {},
                                   const at::Tensor& edge_weight = {}) {
    return run(x, edges, edge_attr, edge_weight, /*with_attention=*/true);
  }

  void reset() override {
    check_options();
    const int64_t width = options.heads() * options.out_channels();
    const int64_t out_width = options.concat() ? width : options.out_channels();
    const auto projection = [&](const char* name, int64_t in, int64_t out) {
      return register_module(name,
                             torch::nn::Linear(torch::nn::LinearOptions(in, out).bias(false)));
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

  /// Glorot-uniform weights and a zero bias.
  void reset_parameters() {
    const at::NoGradGuard no_grad;
    for (const at::Tensor& parameter : parameters()) {
      if (parameter.dim() == 1) {
        parameter.zero_();
      } else {
        const double bound =
            std::sqrt(6.0 / static_cast<double>(parameter.size(-2) + parameter.size(-1)));
        parameter.uniform_(-bound, bound);
      }
    }
  }

  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::GATConv(" << options.in_channels() << ", " << options.out_channels()
           << ", heads=" << options.heads() << ")";
  }

  GATConvOptions options;
  torch::nn::Linear lin{nullptr};
  torch::nn::Linear lin_src{nullptr};
  torch::nn::Linear lin_dst{nullptr};
  torch::nn::Linear lin_edge{nullptr};
  torch::nn::Linear res{nullptr};
  at::Tensor att_src;
  at::Tensor att_dst;
  at::Tensor att_edge;
  at::Tensor bias;

 private:
  [[nodiscard]] int64_t dst_channels() const {
    return options.in_channels_dst().value_or(options.in_channels());
  }

  void check_options() const {
    const auto positive = [](const char* name, int64_t value) {
      TORCH_CHECK(value > 0, "GATConv: ", name, " is ", value, "; expected at least 1");
    };
    positive("in_channels", options.in_channels());
    positive("in_channels_dst", dst_channels());
    positive("out_channels", options.out_channels());
    positive("heads", options.heads());
    positive("edge_dim", options.edge_dim().value_or(1));
    TORCH_CHECK(options.dropout() >= 0 && options.dropout() <= 1, "GATConv: dropout is ",
                options.dropout(), "; expected a value from 0 to 1");
  }

  static void check_features(const char* name, const at::Tensor& x, int64_t nodes,
                             int64_t channels) {
    TORCH_CHECK(x.dim() == 2 && x.size(0) == nodes && x.size(1) == channels, "GATConv: the ", name,
                " features have shape ", x.sizes(), "; expected [", nodes, ", ", channels,
                "], the graph's nodes by the layer's input channels");
  }

  GATOutput run(const NodeFeatures& x, const Edges& edges, const at::Tensor& edge_attr,
                const at::Tensor& edge_weight, bool with_attention) {
    TORCH_CHECK(x.src.defined() && x.src.dim() == 2,
                "GATConv: x must be a tensor of shape [nodes, channels]");
    auto [out, edge_index, attention] =
        checkpointed(&GATConvImpl::attend, x.src, x.bipartite ? x.dst : x.src, x.bipartite,
                     graphs_.resolve(edges, x), edge_attr, edge_weight, with_attention);
    return {std::move(out), std::move(edge_index), std::move(attention)};
  }

  std::tuple<at::Tensor, at::Tensor, at::Tensor> attend(const at::Tensor& x_src, at::Tensor x_dst,
                                                        bool bipartite, const Graph& graph,
                                                        const at::Tensor& edge_attr,
                                                        const at::Tensor& edge_weight,
                                                        bool with_attention) {
    if (!x_dst.defined()) x_dst = att_dst.new_zeros({graph.num_dst(), dst_channels()});
    check_features("source", x_src, graph.num_src(), options.in_channels());
    check_features("target", x_dst, graph.num_dst(), dst_channels());
    const auto prepared = hearth::detail::prepare_edges(graph, edge_attr, edge_weight, options,
                                                        options.add_self_loops() && !bipartite);

    const int64_t heads = options.heads();
    const bool shared = lin && !bipartite;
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
    out = options.concat() ? out.flatten(1) : out.mean(1);
    out = hearth::detail::gat_finish(
        out, res ? hearth::detail::project_linear(x_dst, res->weight) : at::Tensor(), bias);
    return {out, prepared.graph.edge_index(), attention};
  }

  hearth::detail::GraphCache graphs_;
};

TORCH_MODULE(GATConv);

}  // namespace hearth::nn
