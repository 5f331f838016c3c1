// Launches the kernels of GATv2's and the graph transformer's attention.
#include "graph_attention/gpu_backward.cuh"
#include "graph_attention/gpu_forward.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace graph_attention {
namespace {

/// As `with_packs`, with `kLaneValues` in a pack.
template <class F>
void with_lane_packs(const Problem& p, const F& body) {
  with_type(p.dtype, [&]<class T>(T type) {
    if (p.channels % kLaneValues == 0)
      return body(type, std::integral_constant<int, kLaneValues>{});
    body(type, std::integral_constant<int, 1>{});
  });
}

/// Calls `body(T{}, n, form, slicing)` with the build for this problem.
template <class Body>
void with_build(const Problem& p, const Body& body) {
  with_lane_packs(p, [&]<class T, int N>(T type, std::integral_constant<int, N> values) {
    const int width = group_width_for(p.channels / N);
    const Slicing slicing{width, static_cast<int>(ceil_div<int64_t>(p.channels / N, width))};
    if constexpr (N == kLaneValues) {
      if (slicing.slices == 1 && p.edge_dim == 0) {
        return p.is_additive()
                   ? body(type, values, std::integral_constant<Form, Form::Additive>{}, slicing)
                   : body(type, values, std::integral_constant<Form, Form::DotProduct>{}, slicing);
      }
    }
    body(type, values, std::integral_constant<Form, Form::General>{}, slicing);
  });
}

Workspace workspace(const Problem& p) { return {.att_parts = item_count(p.plan.by_target)}; }

void forward(const Problem& p, const Forward& f, void* stream) {
  const Adjacency& by_target = p.plan.by_target;
  with_build(p, [&]<class T, int N, Form F>(T, std::integral_constant<int, N>,
                                            std::integral_constant<Form, F>, Slicing slicing) {
    launch_threads(Attend<T, N, F>{{}, p, f, slicing},
                   item_count(by_target) * p.heads * slicing.lanes(), stream);
  });
  merge_softmax_hubs(by_target, p.dtype, p.heads, p.channels, f.sums, stream);
  if (f.attention != nullptr)
    launch_threads(FinishAttention{{}, p, f}, p.plan.edges * p.heads, stream);
}

void backward(const Problem& p, const Backward& b, void* stream) {
  const Adjacency& by_target = p.plan.by_target;
  const Adjacency& by_source = p.plan.by_source;
  if (b.grad_attention != nullptr) sum_edge_values(by_target, b.attention_delta, stream);
  with_build(p, [&]<class T, int N, Form F>(T, std::integral_constant<int, N>,
                                            std::integral_constant<Form, F>, Slicing slicing) {
    launch_threads(BackwardByTarget<T, N, F>{{}, p, b, slicing},
                   item_count(by_target) * p.heads * slicing.lanes(), stream);
    sum_hub_pieces(by_target, p.dtype, b.piece_rows, b.grad_query, p.width(), stream);
    launch_threads(BackwardBySource<T, N, F>{{}, p, b}, item_count(by_source) * (p.width() / N),
                   stream);
  });
  sum_hub_pieces(by_source, p.dtype, b.piece_rows, b.grad_key, p.width(), stream);
  if (!p.is_additive())
    sum_hub_pieces(by_source, p.dtype, b.piece_value_rows, b.grad_value, p.width(), stream);
}

void edge_gradients(const Problem& p, const Backward& b, const EdgeChunk& chunk, void* stream) {
  with_lane_packs(p, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    launch_threads(EdgeGradients<T, N>{{}, p, b, chunk}, chunk.count * (p.width() / N), stream);
  });
}

}  // namespace
}  // namespace graph_attention

const kernels::graph_attention::Kernels& graph_attention_kernels() {
  static const kernels::graph_attention::Kernels table{
      graph_attention::workspace, graph_attention::forward, graph_attention::backward,
      graph_attention::edge_gradients};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
