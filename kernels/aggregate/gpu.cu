// Launches the kernels of a neighbourhood's sum and maximum.
#include "aggregate/gpu_kernels.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace aggregate {
namespace {

/// Runs a thread for each pack of each item.
template <template <class, int> class Kernel, class Arguments>
void launch_on_items(const Rows& p, const Arguments& arguments, void* stream) {
  with_packs(p.dtype, p.width, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    launch_threads(Kernel<T, N>{{}, p, arguments}, item_count(p.adjacency) * (p.width / N), stream);
  });
}

void sum(const Rows& p, const Factors& factors, void* stream) {
  launch_on_items<Sum>(p, factors, stream);
  sum_hub_pieces(p.adjacency, p.dtype, p.piece_rows, p.out, p.width, stream);
}

void edge_dots(const EdgeDots& p, void* stream) {
  with_packs(p.dtype, p.width, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    const int width = group_width_for(p.width / N);
    launch_threads(DotEdges<T, N>{{}, p, width}, p.plan.edges * width, stream);
  });
}

void maximum(const Rows& p, const Ties& ties, void* stream) {
  launch_on_items<Max>(p, ties, stream);
  with_type(p.dtype, [&]<class T>(T) {
    launch_threads(MergeMaxima<T>{{}, p, ties}, p.adjacency.hubs * p.width, stream);
  });
}

void max_backward(const Rows& p, const MaxBackward& b, void* stream) {
  launch_on_items<ShareMaxima>(p, b, stream);
  sum_hub_pieces(p.adjacency, p.dtype, p.piece_rows, p.out, p.width, stream);
}

}  // namespace
}  // namespace aggregate

const kernels::aggregate::Kernels& aggregate_kernels() {
  static const kernels::aggregate::Kernels table{aggregate::sum, aggregate::edge_dots,
                                                 aggregate::maximum, aggregate::max_backward};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
