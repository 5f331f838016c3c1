#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/nn/detail/graph_layer.hpp>
#include <hearth/ops/aggregate.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// The options of `SAGEConv`. The names and defaults are those of PyG's SAGEConv.
struct SAGEConvOptions {
  /// Takes the two widths that have no default.
  SAGEConvOptions(int64_t in_channels, int64_t out_channels)
      : in_channels_(in_channels), out_channels_(out_channels) {}

  /// Takes the widths of the sources and of the targets, in that order, for bipartite input.
  SAGEConvOptions(std::pair<int64_t, int64_t> in_channels, int64_t out_channels)
      : in_channels_(in_channels.first),
        out_channels_(out_channels),
        in_channels_dst_(in_channels.second) {}

  /// The width of each source's features, and by default of each target's.
  TORCH_ARG(int64_t, in_channels);
  /// The width of each row of the result.
  TORCH_ARG(int64_t, out_channels);
  /// The width of each target's features. By default it is `in_channels`.
  TORCH_ARG(std::optional<int64_t>, in_channels_dst) = std::nullopt;
  /// How the features of a target's neighbours are combined.
  TORCH_ARG(Aggregation, aggr) = Aggregation::Mean;
  /// Scales each row of the result to length 1.
  TORCH_ARG(bool, normalize) = false;
  /// Adds a projection of the targets' input, `lin_r`.
  TORCH_ARG(bool, root_weight) = true;
  /// Passes the sources through `lin` and a ReLU before they are aggregated.
  TORCH_ARG(bool, project) = false;
  /// Whether `lin_l` has a bias, which is then the result's only one.
  TORCH_ARG(bool, bias) = true;
};

/// A GraphSAGE layer (Hamilton, Ying and Leskovec, 2017) on the fused kernel. Its parameters have
/// the names and shapes of PyG's SAGEConv. It adds no loops.
class HEARTH_API SAGEConvImpl : public torch::nn::Cloneable<SAGEConvImpl>, public Checkpointable {
 public:
  /// Makes a layer with the default options.
  SAGEConvImpl(int64_t in_channels, int64_t out_channels)
      : SAGEConvImpl(SAGEConvOptions(in_channels, out_channels)) {}

  /// Makes and initialises the parameters. Throws if an option is out of range.
  explicit SAGEConvImpl(SAGEConvOptions layer_options) : options(layer_options) {
    SAGEConvImpl::reset();
  }

  /// Returns [targets, out_channels].
  at::Tensor forward(const NodeFeatures& x, const Edges& edges) {
    return checkpointed(&SAGEConvImpl::run, x.src, x.dst, x.bipartite,
                        graphs_.resolve(kName, edges, x));
  }

  /// Checks the options and registers new parameters. The constructor and `clone` call it.
  void reset() override {
    using hearth::detail::make_linear;
    hearth::detail::check_channels(kName, options);
    const int64_t in = options.in_channels();
    const int64_t out = options.out_channels();
    if (options.project()) lin = register_module("lin", make_linear(in, in, /*bias=*/true));
    lin_l = register_module("lin_l", make_linear(in, out, options.bias()));
    if (options.root_weight())
      lin_r = register_module(
          "lin_r", make_linear(hearth::detail::dst_channels(options), out, /*bias=*/false));
  }

  /// Draws each projection's values anew, as `torch::nn::Linear` does.
  void reset_parameters() {
    for (const auto& layer : children()) layer->as<torch::nn::Linear>()->reset_parameters();
  }

  /// Writes the layer's name and sizes, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::SAGEConv(" << options.in_channels() << ", " << options.out_channels()
           << ")";
  }

  /// The options that the layer was made with. Don't change those that shape its parameters.
  SAGEConvOptions options;
  /// It projects the sources first, and is empty without `project`.
  torch::nn::Linear lin{nullptr};
  torch::nn::Linear lin_l{nullptr};  ///< It projects the aggregated sources.
  /// It projects the targets, and is empty without `root_weight`.
  torch::nn::Linear lin_r{nullptr};

 private:
  static constexpr const char* kName = "SAGEConv";

  at::Tensor run(const at::Tensor& x_src, const at::Tensor& x_dst, bool is_pair,
                 const Graph& graph) {
    using hearth::detail::project;
    using hearth::detail::project_all;
    const hearth::detail::Sides sides(kName, x_src, x_dst, is_pair, graph, options, lin_l->weight);
    const at::Tensor sources = lin ? project(sides.src, {lin}).front().relu_() : sides.src;
    const NeighborAggregateOptions aggregate{.reduce = options.aggr()};
    at::Tensor out;
    if (options.aggr() != Aggregation::Max &&
        hearth::detail::projects_first(sources, graph, options.out_channels())) {
      const at::Tensor projected = project_all(sources, {lin_l->weight}, {at::Tensor()}).front();
      out = hearth::detail::gat_finish(neighbor_aggregate(projected, graph, aggregate), {},
                                       lin_l->bias);
    } else {
      out = project(neighbor_aggregate(sources.to_dense(), graph, aggregate), {lin_l}).front();
    }
    if (lin_r) out.add_(project(sides.dst, {lin_r}).front());
    if (!options.normalize()) return out;
    // PyG's least length, which float16 cannot hold.
    constexpr double kLeastLength = 1e-12;
    const at::Tensor wide = out.to(c10::promoteTypes(out.scalar_type(), at::kFloat));
    return wide.div(wide.norm(2, {1}, /*keepdim=*/true).clamp_min(kLeastLength))
        .to(out.scalar_type());
  }

  hearth::detail::GraphCache graphs_;
};

/// Holds a shared `SAGEConvImpl`, and takes the arguments of its constructors.
TORCH_MODULE(SAGEConv);

}  // namespace hearth::nn
