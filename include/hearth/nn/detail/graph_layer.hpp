// What the graph layers share: their sources and targets, their checks and their projections.
#pragma once

#include <hearth/nn/detail/graph_edges.hpp>
#include <hearth/ops/detail/gat_projection.hpp>
#include <torch/nn/modules/linear.h>

#include <cmath>

namespace hearth::detail {

inline void check_positive(const char* layer, const char* option, int64_t value) {
  TORCH_CHECK(value > 0, layer, ": ", option, " is ", value, "; expected at least 1");
}

template <class Options>
int64_t dst_channels(const Options& options) {
  return options.in_channels_dst().value_or(options.in_channels());
}

template <class Options>
void check_channels(const char* layer, const Options& options) {
  check_positive(layer, "in_channels", options.in_channels());
  check_positive(layer, "in_channels_dst", dst_channels(options));
  check_positive(layer, "out_channels", options.out_channels());
}

template <class Options>
void check_attention_options(const char* layer, const Options& options) {
  check_channels(layer, options);
  check_positive(layer, "heads", options.heads());
  check_positive(layer, "edge_dim", options.edge_dim().value_or(1));
  TORCH_CHECK(options.dropout() >= 0 && options.dropout() <= 1, layer, ": dropout is ",
              options.dropout(), "; expected a value from 0 to 1");
}

inline torch::nn::Linear make_linear(int64_t in, int64_t out, bool bias) {
  return torch::nn::Linear(torch::nn::LinearOptions(in, out).bias(bias));
}

/// Call it without gradients.
inline void glorot_uniform(const at::Tensor& weight) {
  const double bound = std::sqrt(6.0 / static_cast<double>(weight.size(-2) + weight.size(-1)));
  weight.uniform_(-bound, bound);
}

/// Each of `layers` applied to `x`, which may be sparse.
inline std::vector<at::Tensor> project(const at::Tensor& x,
                                       const std::vector<torch::nn::Linear>& layers) {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
  for (const torch::nn::Linear& layer : layers) {
    weights.push_back(layer->weight);
    biases.push_back(layer->bias);
  }
  return project_all(x, weights, biases);
}

inline void check_features(const char* layer, const char* side, const at::Tensor& x, int64_t nodes,
                           int64_t channels) {
  TORCH_CHECK(x.dim() == 2 && x.size(0) == nodes && x.size(1) == channels, layer, ": the ", side,
              " features have shape ", x.sizes(), "; expected [", nodes, ", ", channels,
              "], the graph's nodes by the layer's input channels");
}

/// The features of a call's sources and of its targets, checked against the graph and the options.
struct Sides {
  /// The features come as in `NodeFeatures`. Missing targets are zeros like `like`.
  template <class Options>
  Sides(const char* layer, const at::Tensor& x, const at::Tensor& given_dst, bool is_pair,
        const Graph& graph, const Options& options, const at::Tensor& like)
      : src(x),
        are_one(!is_pair && !graph.is_block()),
        can_have_loops(graph.is_block() || (!is_pair && !graph.is_bipartite())) {
    check_features(layer, "source", src, graph.num_src(), options.in_channels());
    if (is_pair) {
      dst = given_dst.defined() ? given_dst
                                : like.new_zeros({graph.num_dst(), dst_channels(options)});
    } else {
      dst = are_one ? src : first_rows(src, graph.num_dst());
    }
    check_features(layer, "target", dst, graph.num_dst(), dst_channels(options));
  }

  /// `of_src` applied to the sources, followed by `of_dst` applied to the targets.
  [[nodiscard]] std::vector<at::Tensor> project(
      std::vector<torch::nn::Linear> of_src, const std::vector<torch::nn::Linear>& of_dst) const {
    if (are_one) of_src.insert(of_src.end(), of_dst.begin(), of_dst.end());
    std::vector<at::Tensor> all = detail::project(src, of_src);
    if (are_one || of_dst.empty()) return all;
    for (at::Tensor& each : detail::project(dst, of_dst)) all.push_back(std::move(each));
    return all;
  }

  /// Whether a layer that is set to add loops does so. It warns where PyG's would, and should.
  [[nodiscard]] bool takes_loops(const char* layer) const {
    if (!can_have_loops && targets_look_like_first_sources()) {
      TORCH_WARN_ONCE(
          layer,
          ": the targets are a view of the first sources, but bipartite input gets no "
          "self loops; pass Graph::block(edge_index, sources, targets) to have them, or turn "
          "add_self_loops off");
    }
    return can_have_loops;
  }

  at::Tensor src;
  at::Tensor dst;
  bool are_one;  ///< Whether the sources are the targets.
  bool can_have_loops;

 private:
  static at::Tensor first_rows(const at::Tensor& x, int64_t count) {
    return x.layout() == at::kStrided ? x.narrow(0, 0, count)
                                      : x.to_sparse().narrow_copy(0, 0, count);
  }

  [[nodiscard]] bool targets_look_like_first_sources() const {
    return src.has_storage() && dst.has_storage() && dst.size(0) <= src.size(0) &&
           dst.is_alias_of(src) && dst.storage_offset() == src.storage_offset() &&
           dst.strides() == src.strides();
  }
};

/// [nodes, heads, channels] with its heads side by side, or averaged.
inline at::Tensor join_heads(const at::Tensor& out, bool concat) {
  return concat ? out.flatten(1) : out.mean(1);
}

/// The ops take edge features and vectors in the features' type or in its accumulator type.
inline at::Tensor in_full_precision(const at::Tensor& t, const at::Tensor& features) {
  if (!t.defined() || t.scalar_type() == features.scalar_type()) return t;
  return t.to(features.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

/// A sum over neighbours commutes with a projection. Is projecting first less work?
inline bool projects_first(const at::Tensor& x, const Graph& graph, int64_t out_channels) {
  if (x.layout() != at::kStrided) return true;
  constexpr int64_t kProductsPerGather =
      16;  // The multiply-adds that take as long as gathering a value.
  const int64_t in_channels = x.size(1);
  const auto work = [&](int64_t projected_nodes, int64_t gathered_channels) {
    return projected_nodes * in_channels * out_channels +
           kProductsPerGather * graph.num_edges() * gathered_channels;
  };
  return work(graph.num_src(), out_channels) < work(graph.num_dst(), in_channels);
}

}  // namespace hearth::detail
