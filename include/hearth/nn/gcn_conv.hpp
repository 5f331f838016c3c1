#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/detail/graph_layer.hpp>
#include <hearth/ops/aggregate.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// The options of `GCNConv`. The names and defaults are those of PyG's GCNConv.
struct GCNConvOptions {
  /// Takes the two widths that have no default.
  GCNConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// The width of each node's features.
  TORCH_ARG(int64_t, in_channels);
  /// The width of each row of the result.
  TORCH_ARG(int64_t, out_channels);
  /// Added loops weigh 2. As in PyG 2.7 that needs `edge_weight`, which may be all ones.
  TORCH_ARG(bool, improved) = false;
  /// It changes nothing: a `Graph` keeps its plan anyway, and a call uses its own graph.
  TORCH_ARG(bool, cached) = false;
  /// Gives each target exactly one loop. By default it follows `normalize`, which it needs.
  TORCH_ARG(std::optional<bool>, add_self_loops) = std::nullopt;
  /// Divides each edge by the square roots of its ends' degrees.
  TORCH_ARG(bool, normalize) = true;
  /// Whether a learned bias is added after the aggregation.
  TORCH_ARG(bool, bias) = true;
};

/// A graph convolution (Kipf and Welling, 2017) on the fused kernel. Its parameters have the names
/// and shapes of PyG's GCNConv. `gcn_aggregate` says what it computes on a sampled block.
class HEARTH_API GCNConvImpl : public torch::nn::Cloneable<GCNConvImpl>, public Checkpointable {
 public:
  /// Makes a layer with the default options.
  GCNConvImpl(int64_t in_channels, int64_t out_channels)
      : GCNConvImpl(GCNConvOptions(in_channels, out_channels)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit GCNConvImpl(GCNConvOptions layer_options) : options(layer_options) {
    GCNConvImpl::reset();
  }

  /// `x` is [sources, in_channels], dense or sparse, and `edge_weight` [E] or [E, 1]. Returns
  /// [targets, out_channels].
  at::Tensor forward(const at::Tensor& x, const Edges& edges, const at::Tensor& edge_weight = {}) {
    return checkpointed(&GCNConvImpl::run, x, graphs_.resolve(kName, edges, x), edge_weight);
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    hearth::detail::check_positive(kName, "in_channels", options.in_channels());
    hearth::detail::check_positive(kName, "out_channels", options.out_channels());
    TORCH_CHECK(options.normalize() || !adds_loops(), kName, ": add_self_loops needs normalize");
    lin = register_module(
        "lin",
        hearth::detail::make_linear(options.in_channels(), options.out_channels(), /*bias=*/false));
    if (options.bias()) bias = register_parameter("bias", torch::empty({options.out_channels()}));
    reset_parameters();
  }

  /// Draws a Glorot-uniform weight, and sets the bias to zero.
  void reset_parameters() {
    const at::NoGradGuard no_grad;
    hearth::detail::glorot_uniform(lin->weight);
    if (bias.defined()) bias.zero_();
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::GCNConv(" << options.in_channels() << ", " << options.out_channels()
           << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  GCNConvOptions options;
  torch::nn::Linear lin{nullptr};  ///< It projects the features, and has no bias of its own.
  at::Tensor bias;  ///< It is added to the result, and is undefined without the option `bias`.

 private:
  static constexpr const char* kName = "GCNConv";

  [[nodiscard]] bool adds_loops() const {
    return options.add_self_loops().value_or(options.normalize());
  }

  at::Tensor run(const at::Tensor& x, const Graph& graph, const at::Tensor& edge_weight) {
    using hearth::detail::project_all;
    hearth::detail::check_features(kName, "source", x, graph.num_src(), options.in_channels());
    const at::Tensor weights = hearth::detail::checked_edge_weight(kName, edge_weight, graph);
    if (options.improved() && !weights.defined()) {
      TORCH_WARN_ONCE(
          kName,
          ": as in PyG 2.7, improved has no effect without edge_weight; pass ones to have it");
    }
    if (!hearth::detail::projects_first(x, graph, options.out_channels()))
      return project_all(aggregate(x, graph, weights), {lin->weight}, {bias}).front();
    const at::Tensor out = aggregate(hearth::detail::project(x, {lin}).front(), graph, weights);
    return hearth::detail::gat_finish(out, {}, bias);
  }

  [[nodiscard]] at::Tensor aggregate(const at::Tensor& x, const Graph& graph,
                                     const at::Tensor& edge_weight) const {
    const at::Tensor weights = hearth::detail::in_full_precision(edge_weight, x);
    if (!options.normalize()) return neighbor_aggregate(x, graph, {.edge_weight = weights});
    return gcn_aggregate(x, graph,
                         {.edge_weight = weights,
                          .add_self_loops = adds_loops(),
                          .loop_weight = options.improved() ? 2.0 : 1.0});
  }

  hearth::detail::GraphCache graphs_;
};

/// Holds a shared `GCNConvImpl`, and takes the arguments of its constructors.
TORCH_MODULE(GCNConv);

}  // namespace hearth::nn
