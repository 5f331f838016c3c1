// Launches the kernels that the graph families share.
#include "graph/gpu_hubs.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::graph {

void sum_hub_pieces(const Adjacency& adjacency, DType dtype, const void* parts, void* out,
                    int64_t width, void* stream) {
  with_type(dtype, [&]<class T>(T) {
    launch_threads(SumHubPieces<T>{{}, adjacency, parts, out, width}, adjacency.hubs * width,
                   stream);
  });
}

void merge_softmax_hubs(const Adjacency& adjacency, DType dtype, int64_t heads, int64_t channels,
                        const SoftmaxSums& sums, void* stream) {
  with_type(dtype, [&]<class T>(T) {
    launch_threads(MergeHubs<T>{{}, adjacency, heads, channels, sums},
                   adjacency.hubs * heads * channels, stream);
  });
}

void sum_edge_values(const Adjacency& adjacency, const EdgeSums& sums, void* stream) {
  launch_threads(SumEdgeValues{{}, adjacency, sums}, item_count(adjacency) * sums.heads, stream);
  sum_hub_pieces(adjacency, DType::Float32, sums.piece_sums, sums.sums, sums.heads, stream);
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU::graph
