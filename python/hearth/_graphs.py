"""The aggregations of the five graph layers. None makes a tensor of edges x channels.

`edge_index` is [2, E], with the sources in row 0. Below, an edge e leads from j to i.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hearth._library import ops


class LoopedEdges(NamedTuple):
    plan: list[Tensor]
    edge_index: Tensor
    kept: Tensor  # The positions of the given edges that are no loops. They come first.


def plan_of(edge_index: Tensor, sources: int, targets: int, loops: bool = False) -> list[Tensor]:
    """With `loops`, each node that is on both sides gets exactly one."""
    return ops._planned_edges(as_plain(edge_index), sources, targets, loops, False)


def with_loops(edge_index: Tensor, sources: int, targets: int) -> LoopedEdges:
    *plan, looped, kept = ops._planned_edges(as_plain(edge_index), sources, targets, True, True)
    return LoopedEdges(plan, looped, kept)


def as_plain(edge_index: Tensor) -> Tensor:
    """PyG's `EdgeIndex` only wraps a tensor."""
    is_wrapper = type(edge_index) is not torch.Tensor and hasattr(edge_index, "as_tensor")
    return edge_index.as_tensor() if is_wrapper else edge_index  # type: ignore[attr-defined]


def clear_graph_plans() -> None:
    """Frees the plans that are kept for recent `edge_index` tensors."""
    ops._clear_graph_plans()


def neighbor_aggregate(
    x: Tensor,
    edge_index: Tensor,
    reduce: Literal["sum", "mean", "max"] = "sum",
    *,
    num_targets: int | None = None,
    edge_weight: Tensor | None = None,
    source_scale: Tensor | None = None,
    target_scale: Tensor | None = None,
) -> Tensor:
    """`out[i] = target_scale[i] * reduce(edge_weight[e] * source_scale[j] * x[j])`.

    `x` is [sources, C], and the result [num_targets, C], by default with as many rows. A target
    without edges gets zeros. A maximum takes no factors.
    """
    plan = plan_of(edge_index, x.size(0), x.size(0) if num_targets is None else num_targets)
    return ops.neighbor_aggregate(x, plan, reduce, edge_weight, source_scale, target_scale)


def gcn_aggregate(
    x: Tensor,
    edge_index: Tensor,
    *,
    edge_weight: Tensor | None = None,
    add_self_loops: bool = True,
    loop_weight: float = 1.0,
) -> Tensor:
    """`D^-1/2 A D^-1/2 x` for `x` [nodes, C], where D holds the weighted in-degrees of A.

    `add_self_loops` gives each node exactly one loop. Beside `edge_weight`, a loop that is already
    there keeps its weight, and an added one weighs `loop_weight`. As in PyG, that has no effect
    without `edge_weight`.
    """
    nodes, kept = x.size(0), None
    if add_self_loops and edge_weight is not None:
        plan, _, kept = with_loops(edge_index, nodes, nodes)
    else:
        plan = plan_of(edge_index, nodes, nodes, add_self_loops)
    edges = as_plain(edge_index)
    return ops._gcn_aggregate(x, edges, plan, kept, edge_weight, add_self_loops, loop_weight)


def gat_aggregate(
    x: Tensor,
    score_src: Tensor,
    score_dst: Tensor,
    edge_index: Tensor,
    *,
    edge_score: Tensor | None = None,
    edge_weight: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout_p: float = 0.0,
) -> Tensor:
    """GAT's aggregation, for each head. It adds no loops.

        a = softmax over i's edges of leaky_relu(score_src[j] + score_dst[i] + edge_score[e])
        out[i] = sum of dropout(a) * edge_weight[e] * x[j]

    `x` is [sources, H, C], `score_src` [sources, H], `score_dst` [targets, H], `edge_score`
    [E, H] and `edge_weight` [E]. The result is [targets, H, C].
    """
    plan = plan_of(edge_index, x.size(0), score_dst.size(0))
    options = edge_score, edge_weight, negative_slope, dropout_p
    return ops.gat_aggregate(x, score_src, score_dst, plan, *options)


def gat_aggregate_with_attention(
    x: Tensor,
    score_src: Tensor,
    score_dst: Tensor,
    edge_index: Tensor,
    *,
    edge_score: Tensor | None = None,
    edge_weight: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`gat_aggregate`, and its attention weights after dropout: [E, H]."""
    plan = plan_of(edge_index, x.size(0), score_dst.size(0))
    options = edge_score, edge_weight, negative_slope, dropout_p
    return ops.gat_aggregate_with_attention(x, score_src, score_dst, plan, *options)


def gatv2_aggregate(
    x_src: Tensor,
    x_dst: Tensor,
    att: Tensor,
    edge_index: Tensor,
    *,
    edge_attr: Tensor | None = None,
    edge_projection: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout_p: float = 0.0,
) -> Tensor:
    """GATv2's aggregation, for each head, with r = edge_projection @ edge_attr[e].

        a = softmax over i's edges of <att, leaky_relu(x_src[j] + x_dst[i] + r)>
        out[i] = sum of dropout(a) * x_src[j]

    `x_src` is [sources, H, C], `x_dst` and the result [targets, H, C], `att` [H, C], `edge_attr`
    [E, D] and `edge_projection` [H * C, D]. It adds no loops.
    """
    plan = plan_of(edge_index, x_src.size(0), x_dst.size(0))
    options = edge_attr, edge_projection, negative_slope, dropout_p
    return ops.gatv2_aggregate(x_src, x_dst, att, plan, *options)[0]


def gatv2_aggregate_with_attention(
    x_src: Tensor,
    x_dst: Tensor,
    att: Tensor,
    edge_index: Tensor,
    *,
    edge_attr: Tensor | None = None,
    edge_projection: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`gatv2_aggregate`, and its attention weights after dropout: [E, H]."""
    plan = plan_of(edge_index, x_src.size(0), x_dst.size(0))
    options = edge_attr, edge_projection, negative_slope, dropout_p
    return ops.gatv2_aggregate(x_src, x_dst, att, plan, *options, with_attention=True)


def transformer_aggregate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_index: Tensor,
    *,
    edge_attr: Tensor | None = None,
    edge_projection: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """The graph transformer's aggregation, for each head, with r = edge_projection @ edge_attr[e].

        a = softmax over i's edges of scale * <query[i], key[j] + r>
        out[i] = sum of dropout(a) * (value[j] + r)

    `query` and the result are [targets, H, C], `key` and `value` [sources, H, C], `edge_attr`
    [E, D] and `edge_projection` [H * C, D]. By default `scale` is 1 / sqrt(C). It adds no loops.
    """
    plan = plan_of(edge_index, key.size(0), query.size(0))
    options = edge_attr, edge_projection, scale, dropout_p
    return ops.transformer_aggregate(query, key, value, plan, *options)[0]


def transformer_aggregate_with_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_index: Tensor,
    *,
    edge_attr: Tensor | None = None,
    edge_projection: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`transformer_aggregate`, and its attention weights before dropout: [E, H]."""
    plan = plan_of(edge_index, key.size(0), query.size(0))
    options = edge_attr, edge_projection, scale, dropout_p
    return ops.transformer_aggregate(query, key, value, plan, *options, with_attention=True)
