// Launches the GAT kernels. params.hpp has the mathematics.
#include "gat/gpu_backward.cuh"
#include "gat/gpu_forward.cuh"
#include "gat/gpu_scores.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {
namespace gat {
namespace {

void forward(const Problem& p, const Forward& f, void* stream) {
  const int64_t heads = item_count(p.by_target) * p.heads;
  with_packs(p.dtype, p.channels, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    launch_threads(Aggregate<T, N>{{}, p, f}, heads * (p.channels / N), stream);
  });
  merge_softmax_hubs(p.by_target, p.dtype, p.heads, p.channels,
                     {f.out, f.stats, f.piece_rows, f.piece_stats}, stream);
  if (f.attention != nullptr) launch_threads(WriteAttention{{}, p, f}, heads, stream);
}

void sum_by_target(const Problem& p, const Backward& b, const void* values,
                   const int64_t* positions, void* stream) {
  sum_edge_values(p.by_target, {values, positions, p.heads, b.grad_score_dst, b.piece_sums},
                  stream);
}

/// Launches the build with the largest team that a group of `width` lanes holds.
template <class T, int N, int Team = kEdgesAtOnce>
void propagate(const Problem& p, const Backward& b, int width, void* stream) {
  if constexpr (Team > 1) {
    if (width < Team) return propagate<T, N, Team / 2>(p, b, width, stream);
  }
  launch_threads(Propagate<T, N, Team>{{}, p, b, width}, item_count(p.by_source) * p.heads * width,
                 stream);
}

void backward(const Problem& p, const Backward& b, void* stream) {
  // grad_score_dst holds the attention's share of delta until the records are written.
  if (b.attention_delta != nullptr)
    sum_by_target(p, b, b.attention_delta, p.by_target.edge_ids, stream);
  with_packs(p.dtype, p.channels, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    const int width = group_width_for(p.channels / N);
    launch_threads(WriteRecords<T, N>{{}, p, b, width}, p.by_target.rows * p.heads * width, stream);
    propagate<T, N>(p, b, width, stream);
  });
  sum_hub_pieces(p.by_source, p.dtype, b.piece_rows, b.grad_x, p.heads * p.channels, stream);
  sum_hub_pieces(p.by_source, DType::Float32, b.piece_sums, b.grad_score_src, p.heads, stream);
  sum_by_target(p, b, b.edge_dz, p.source_positions, stream);
}

void scores_forward(const Scores& p, void* stream) {
  with_packs(p.dtype, p.channels, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    const int width = group_width_for(p.channels / N);
    launch_threads(ScoresForward<T, N>{{}, p, width}, p.nodes * p.heads * width, stream);
  });
}

void scores_backward(const Scores& p, void* stream) {
  const int64_t parts = ceil_div<int64_t>(p.nodes, kScoreRows);
  with_packs(p.dtype, p.channels, [&]<class T, int N>(T, std::integral_constant<int, N>) {
    launch_threads(ScoresBackward<T, N>{{}, p}, parts * p.heads * (p.channels / N), stream);
  });
}

}  // namespace
}  // namespace gat

const kernels::gat::Kernels& gat_kernels() {
  static const kernels::gat::Kernels table{gat::forward, gat::backward};
  return table;
}

const gat_scores::Kernels& gat_scores_kernels() {
  static const gat_scores::Kernels table{gat::scores_forward, gat::scores_backward};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
