// Lets Python drive Hearth's C++ modules, so that parity tests and benchmarks can put them in one
// process with their peers. It is not installed.
#include <hearth/nn/gat_conv.hpp>
#include <hearth/nn/gatv2_conv.hpp>
#include <hearth/nn/gcn_conv.hpp>
#include <hearth/nn/sage_conv.hpp>
#include <hearth/nn/transformer_block.hpp>
#include <hearth/nn/transformer_conv.hpp>
#include <hearth/ops/sampling.hpp>
#include <torch/custom_class.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

template <class Module>
struct Bridged : torch::CustomClassHolder {
  explicit Bridged(Module held) : module(std::move(held)) {}
  Module module;
};

/// Registers the class with the methods that every module has.
template <class Module>
auto bridge(torch::Library& library, const char* name) {
  using Self = c10::intrusive_ptr<Bridged<Module>>;
  return library.class_<Bridged<Module>>(name)
      .def("parameters",
           [](const Self& self) {
             c10::Dict<std::string, Tensor> all;
             for (const auto& item : self->module->named_parameters()) {
               all.insert(item.key(), item.value());
             }
             return all;
           })
      .def("train", [](const Self& self, bool on) { self->module->train(on); })
      .def("to", [](const Self& self, const Tensor& like) {
        self->module->to(like.device(), like.scalar_type());
      });
}

struct BridgedGraph : torch::CustomClassHolder {
  BridgedGraph(const Tensor& edge_index, int64_t nodes) : graph(edge_index, nodes) {}
  explicit BridgedGraph(hearth::Graph held) : graph(std::move(held)) {}
  hearth::Graph graph;
};
using GraphPointer = c10::intrusive_ptr<BridgedGraph>;

void bridge_graph(torch::Library& library) {
  library.class_<BridgedGraph>("Graph")
      .def(torch::init<Tensor, int64_t>())
      .def("edge_index", [](const GraphPointer& self) { return self->graph.edge_index(); })
      .def("num_dst", [](const GraphPointer& self) { return self->graph.num_dst(); })
      .def("gcn_aggregate", [](const GraphPointer& self,
                               const Tensor& x) { return hearth::gcn_aggregate(x, self->graph); })
      .def("sample", [](const GraphPointer& self, const Tensor& seed_nodes,
                        std::vector<int64_t> fanout, bool loops, int64_t seed) {
        const hearth::SampledBatch batch = hearth::sample_neighbors(
            self->graph, seed_nodes, {.fanout = std::move(fanout), .plan_self_loops = loops}, seed);
        c10::List<GraphPointer> blocks;
        for (const hearth::Graph& block : batch.blocks)
          blocks.push_back(c10::make_intrusive<BridgedGraph>(block));
        return std::tuple(blocks, batch.nodes);
      });
  library.def("block", [](const Tensor& edge_index, int64_t num_src, int64_t num_dst) {
    return c10::make_intrusive<BridgedGraph>(hearth::Graph::block(edge_index, num_src, num_dst));
  });
}

/// A layer's options by PyG's names.
class Settings {
 public:
  using Values = c10::Dict<std::string, c10::IValue>;

  explicit Settings(const Values& values) : values_(values) {}

  template <class Options>
  [[nodiscard]] Options as() const {
    const auto in = values_.at("in_channels").toIntVector();
    Options options(in.at(0), values_.at("out_channels").toInt());
    if constexpr (requires { options.in_channels_dst(); }) {
      if (in.size() == 2) options.in_channels_dst(in[1]);
    }
#define HEARTH_READ(name) \
  if constexpr (requires { options.name(); }) read(values_.at(#name), options.name());
    // clang-format off
    HEARTH_READ(add_self_loops) HEARTH_READ(aggr) HEARTH_READ(beta) HEARTH_READ(bias)
    HEARTH_READ(concat) HEARTH_READ(dropout) HEARTH_READ(edge_dim) HEARTH_READ(fill_value)
    HEARTH_READ(heads) HEARTH_READ(improved) HEARTH_READ(negative_slope) HEARTH_READ(normalize)
    HEARTH_READ(project) HEARTH_READ(residual) HEARTH_READ(root_weight) HEARTH_READ(share_weights)
    // clang-format on
#undef HEARTH_READ
                    return options;
  }

 private:
  template <class T>
  static void read(const c10::IValue& from, T& to) {
    to = from.to<T>();
  }
  static void read(const c10::IValue& from, hearth::Aggregation& to) {
    to = static_cast<hearth::Aggregation>(from.toInt());
  }
  static void read(const c10::IValue& from, hearth::nn::LoopFillValue& to) {
    if (from.isDouble()) to = from.toDouble();
    if (from.isTensor()) to = from.toTensor();
    if (from.isInt()) to = static_cast<hearth::nn::LoopFill>(from.toInt());
  }

  Values values_;
};

hearth::nn::NodeFeatures features_of(const std::vector<Tensor>& x) {
  using hearth::nn::NodeFeatures;
  return x.size() == 2 ? NodeFeatures(std::pair(x[0], x[1])) : NodeFeatures(x.at(0));
}

hearth::nn::Edges edges_of(const c10::IValue& edges) {
  if (edges.isTensor()) return edges.toTensor();
  return edges.toCustomClass<BridgedGraph>()->graph;
}

/// Its `call` takes one or two tensors of features, a graph or edges, and the edges' tensors.
template <class Layer, class Options>
void bridge_layer(torch::Library& library, const char* name) {
  using Self = c10::intrusive_ptr<Bridged<Layer>>;
  bridge<Layer>(library, name)
      .def(torch::init([](const Settings::Values& values) {
        return c10::make_intrusive<Bridged<Layer>>(Layer(Settings(values).as<Options>()));
      }))
      .def("forward", [](const Self& self, const Tensor& x,
                         const GraphPointer& graph) { return self->module(x, graph->graph); })
      .def("call",
           [](const Self& self, const std::vector<Tensor>& x, const c10::IValue& edges,
              const OptionalTensor& edge_attr,
              const OptionalTensor& edge_weight) -> std::vector<Tensor> {
             Layer& layer = self->module;
             const auto listed = [](const hearth::nn::GATOutput& result) {
               return std::vector{result.out, result.edge_index, result.attention};
             };
             if constexpr (std::same_as<Layer, hearth::nn::GCNConv>) {
               return {layer(x.at(0), edges_of(edges), or_undefined(edge_weight))};
             } else if constexpr (std::same_as<Layer, hearth::nn::SAGEConv>) {
               return {layer(features_of(x), edges_of(edges))};
             } else if constexpr (std::same_as<Layer, hearth::nn::GATConv>) {
               return listed(layer->forward_with_attention(features_of(x), edges_of(edges),
                                                           or_undefined(edge_attr),
                                                           or_undefined(edge_weight)));
             } else {
               return listed(layer->forward_with_attention(features_of(x), edges_of(edges),
                                                           or_undefined(edge_attr)));
             }
           });
}

void bridge_graph_layers(torch::Library& library) {
  namespace nn = hearth::nn;
  bridge_layer<nn::GATConv, nn::GATConvOptions>(library, "GATConv");
  bridge_layer<nn::GATv2Conv, nn::GATv2ConvOptions>(library, "GATv2Conv");
  bridge_layer<nn::TransformerConv, nn::TransformerConvOptions>(library, "TransformerConv");
  bridge_layer<nn::SAGEConv, nn::SAGEConvOptions>(library, "SAGEConv");
  bridge_layer<nn::GCNConv, nn::GCNConvOptions>(library, "GCNConv");
}

void bridge_transformer(torch::Library& library) {
  using hearth::nn::TransformerBlock;
  bridge<TransformerBlock>(library, "TransformerBlock")
      .def(torch::init([](int64_t width, int64_t heads, int64_t hidden) {
        return c10::make_intrusive<Bridged<TransformerBlock>>(TransformerBlock(
            hearth::nn::TransformerBlockOptions(width, heads, hidden).rotary(true)));
      }))
      .def("forward", [](const c10::intrusive_ptr<Bridged<TransformerBlock>>& self, const Tensor& x,
                         int64_t window) {
        return self->module(x, hearth::AttentionMask::window(window - 1, 0));
      });
}

}  // namespace

TORCH_LIBRARY(hearth_bridge, m) {
  bridge_graph(m);
  bridge_graph_layers(m);
  bridge_transformer(m);
}
