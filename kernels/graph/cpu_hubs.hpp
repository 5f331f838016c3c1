// What the CPU kernels do after their batches: they combine the pieces of each hub, in order.
#pragma once

#include "graph/adjacency.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// `out[row] = the sum of parts[piece]` over each hub's pieces, with `width` values a row. `out`
/// holds `dtype`, and `parts` its accumulator type.
void sum_hub_pieces(const graph::Adjacency& adjacency, DType dtype, const void* parts, void* out,
                    int64_t width);

/// Merges the pieces of each hub, which have a softmax each, into the hub's row.
void merge_softmax_hubs(const graph::Adjacency& adjacency, DType dtype, int64_t heads,
                        int64_t channels, const graph::SoftmaxSums& sums);

/// For every row, hubs included. The values are in the accumulator type of `dtype`.
void sum_edge_values(const graph::Adjacency& adjacency, int64_t edges, DType dtype,
                     const graph::EdgeSums& sums);

}  // namespace hearth::kernels::cpu::HEARTH_ISA
