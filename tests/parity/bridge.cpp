// Lets Python drive Hearth's C++ modules, so that parity tests and benchmarks can put them in one
// process with their peers. It is not installed.
#include <ATen/Parallel.h>
#include <hearth/nn/gat_conv.hpp>
#include <hearth/nn/transformer_block.hpp>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <bit>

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
  hearth::Graph graph;
};

void bridge_gat(torch::Library& library) {
  using hearth::nn::GATConv;
  using hearth::nn::LoopFill;
  using Self = c10::intrusive_ptr<Bridged<GATConv>>;
  library.class_<BridgedGraph>("Graph").def(torch::init<Tensor, int64_t>());
  bridge<GATConv>(library, "GATConv")
      .def(torch::init([](const std::vector<int64_t>& in, int64_t out, int64_t heads, bool concat,
                          double slope, double dropout, bool loops, std::optional<int64_t> edge_dim,
                          const c10::IValue& fill, bool bias, bool residual) {
        auto options = hearth::nn::GATConvOptions(in.at(0), out).heads(heads).concat(concat);
        options.negative_slope(slope).dropout(dropout).add_self_loops(loops).edge_dim(edge_dim);
        options.bias(bias).residual(residual);
        if (in.size() == 2) options.in_channels_dst(in[1]);
        if (fill.isDouble()) options.fill_value(fill.toDouble());
        if (fill.isTensor()) options.fill_value(fill.toTensor());
        if (fill.isInt()) options.fill_value(static_cast<LoopFill>(fill.toInt()));
        return c10::make_intrusive<Bridged<GATConv>>(GATConv(options));
      }))
      .def("forward",
           [](const Self& self, const Tensor& x, const c10::intrusive_ptr<BridgedGraph>& graph) {
             return self->module(x, graph->graph);
           })
      .def("forward_with_attention",
           [](const Self& self, const std::vector<Tensor>& x, const Tensor& edge_index,
              const OptionalTensor& edge_attr, const OptionalTensor& edge_weight) {
             using hearth::nn::NodeFeatures;
             const auto result = self->module->forward_with_attention(
                 x.size() == 2 ? NodeFeatures(std::pair(x[0], x[1])) : NodeFeatures(x.at(0)),
                 edge_index, or_undefined(edge_attr), or_undefined(edge_weight));
             return std::tuple(result.out, result.edge_index, result.attention);
           });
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

template <int Lines>
uint32_t touch_lines(const float* data, int64_t width, const int32_t* rows, int64_t count) {
  constexpr int64_t kLine = 16;
  constexpr int64_t kAhead = 32;
  uint32_t bits = 0;
  for (int64_t e = 0; e < count; ++e) {
    const float* row = data + rows[e] * width;
    const float* upcoming = data + rows[std::min(e + kAhead, count - 1)] * width;
    for (int64_t c = 0; c < width; c += Lines * kLine) {
#pragma GCC unroll 8
      for (int64_t line = 0; line < Lines; ++line) {
        const int64_t at = std::min(c + line * kLine, width - 1);
        __builtin_prefetch(upcoming + at, 0, 2);
        bits ^= std::bit_cast<uint32_t>(row[at]);
      }
    }
  }
  return bits;
}

/// The floor of a gather: reads one number from each cache line of the rows `index` of `x`.
double touch_rows(const Tensor& x, const Tensor& index) {
  const int64_t width = x.stride(0);
  const auto touch = width > 64 ? touch_lines<8> : (width > 16 ? touch_lines<4> : touch_lines<1>);
  return at::parallel_reduce(
      0, index.numel(), 1024, 0.0,
      [&](int64_t begin, int64_t end, double total) {
        return total + touch(x.const_data_ptr<float>(), width,
                             index.const_data_ptr<int32_t>() + begin, end - begin);
      },
      std::plus<>());
}

}  // namespace

TORCH_LIBRARY(hearth_bridge, m) {
  bridge_gat(m);
  bridge_transformer(m);
  m.def("touch_rows(Tensor x, Tensor index) -> float", touch_rows);
}
