"""The forwards of PyG's five layers on Hearth's kernels, with PyG's arguments and its rules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils.loop import compute_loop_attr

from hearth._graphs import gcn_aggregate, neighbor_aggregate, plan_of, with_loops
from hearth._library import ops
from hearth._patch.forwards import fall_back
from hearth._patch.pyg_obstacles import REDUCTIONS, call_obstacle, must_initialize

Features = Tensor | tuple[Tensor, Tensor | None]
Size = tuple[int, int] | None

# Marks GCN's cached weights where they follow from the degrees, which are quicker to apply.
FROM_DEGREES = "_hearth_from_degrees"


def gat(
    conv: Any,
    x: Features,
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    size: Size = None,
    return_attention_weights: bool | None = None,
) -> Any:
    src, dst = sides = _sides(x)
    reason = call_obstacle(conv, sides, edge_index, size)
    if reason or must_initialize(conv):
        return _own_forward(conv, reason, x, edge_index, edge_attr, size, return_attention_weights)
    lin_src, lin_dst = (conv.lin_src, conv.lin_dst) if conv.lin is None else (conv.lin, conv.lin)
    if isinstance(x, Tensor) and lin_src is lin_dst:
        features, score_src, score_dst = ops._gat_project(
            src, lin_src.weight, conv.att_src, conv.att_dst
        )
    else:
        features, score_src = ops._gat_project(src, lin_src.weight, conv.att_src, None)
        if dst is None:
            score_dst = score_src.new_zeros(_target_count(sides, size), conv.heads)
        else:
            score_dst = ops._project_scores(dst, lin_dst.weight, conv.att_dst)
    with_attention = isinstance(return_attention_weights, bool)
    attr = None if conv.lin_edge is None else edge_attr  # PyG ignores it without `edge_dim`.
    plan, edges, attr = _looped(
        conv, edge_index, attr, src.size(0), score_dst.size(0), with_attention
    )
    edge_score = (
        None if attr is None else ops._project_scores(attr, conv.lin_edge.weight, conv.att_edge)
    )
    aggregate = ops.gat_aggregate_with_attention if with_attention else ops.gat_aggregate
    result = aggregate(
        _by_head(conv, features),
        score_src,
        score_dst,
        plan,
        edge_score,
        None,
        conv.negative_slope,
        _dropout(conv),
    )
    residual = None if conv.res is None or dst is None else _project(dst, [conv.res])[0]
    out = _join_heads(conv, result[0] if with_attention else result).to(conv.att_src.dtype)
    out = ops._finish_layer(out, residual, conv.bias)
    return (out, (edges, result[1].to(out.dtype, copy=True))) if with_attention else out


def gatv2(
    conv: Any,
    x: Features,
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Any:
    src, dst = sides = _sides(x)
    reason = call_obstacle(conv, sides, edge_index)
    if (
        reason
        or dst is None
        or must_initialize(conv)
        or (edge_attr is not None and conv.lin_edge is None)
    ):
        return _own_forward(conv, reason, x, edge_index, edge_attr, return_attention_weights)
    projects_once = conv.share_weights and isinstance(x, Tensor)
    of_targets = [] if projects_once else [conv.lin_r]
    projected = _project_sides(
        x, [conv.lin_l], of_targets + ([] if conv.res is None else [conv.res])
    )
    sources, targets = _by_head(conv, projected[0]), _by_head(conv, projected[len(of_targets)])
    with_attention = isinstance(return_attention_weights, bool)
    plan, edges, attr = _looped(
        conv, edge_index, edge_attr, src.size(0), dst.size(0), with_attention
    )
    projection = None if attr is None else conv.lin_edge.weight
    out, attention = ops.gatv2_aggregate(
        sources,
        targets,
        conv.att.squeeze(0),
        plan,
        attr,
        projection,
        conv.negative_slope,
        _dropout(conv),
        with_attention,
    )
    residual = None if conv.res is None else projected[-1]
    out = ops._finish_layer(_join_heads(conv, out).to(conv.att.dtype), residual, conv.bias)
    return (out, (edges, attention.to(out.dtype, copy=True))) if with_attention else out


def transformer(
    conv: Any,
    x: Features,
    edge_index: Tensor,
    edge_attr: Tensor | None = None,
    return_attention_weights: bool | None = None,
) -> Any:
    src, dst = sides = _sides(x)
    reason = call_obstacle(conv, sides, edge_index)
    if (edge_attr is None) != (conv.lin_edge is None):
        reason = reason or "edge_attr and edge_dim do not go together"
    if reason or dst is None or must_initialize(conv):
        return _own_forward(conv, reason, x, edge_index, edge_attr, return_attention_weights)
    of_targets = [conv.lin_query, conv.lin_skip] if conv.root_weight else [conv.lin_query]
    projected = _project_sides(x, [conv.lin_key, conv.lin_value], of_targets)
    key, value, query = (_by_head(conv, each) for each in projected[:3])
    with_attention = isinstance(return_attention_weights, bool)
    plan = plan_of(edge_index, src.size(0), dst.size(0))
    projection = None if edge_attr is None else conv.lin_edge.weight
    out, attention = ops.transformer_aggregate(
        query, key, value, plan, edge_attr, projection, None, _dropout(conv), with_attention
    )
    out = _join_heads(conv, out)
    if not conv.root_weight:
        out = out.clone()  # Backward reads the aggregation's own result.
    elif conv.lin_beta is None:
        out = projected[3].add_(out)
    else:
        root = projected[3]
        out = out.lerp(root, conv.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid())
    return (out, (edge_index, attention.to(out.dtype, copy=True))) if with_attention else out


def sage(conv: Any, x: Features, edge_index: Tensor, size: Size = None) -> Any:
    src, dst = sides = _sides(x)
    reason = call_obstacle(conv, sides, edge_index, size)
    if reason or must_initialize(conv):
        return _own_forward(conv, reason, x, edge_index, size)
    if conv.project:
        src = _project(src, [conv.lin])[0].relu_()
    reduce: Any = REDUCTIONS[type(conv.aggr_module)]
    targets = _target_count(sides, size)
    if reduce != "max" and isinstance(x, Tensor) and _narrows(conv.lin_l):
        (projected,) = ops._project_all(src, [conv.lin_l.weight], [None])
        out = ops._finish_layer(
            neighbor_aggregate(projected, edge_index, reduce), None, conv.lin_l.bias
        )
    else:
        (out,) = _project(
            neighbor_aggregate(src, edge_index, reduce, num_targets=targets), [conv.lin_l]
        )
    if conv.root_weight and dst is not None:
        out = out.add_(_project(dst, [conv.lin_r])[0])
    return torch.nn.functional.normalize(out, dim=-1) if conv.normalize else out


def gcn(conv: Any, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Any:
    reason = call_obstacle(conv, (x, x), edge_index) if isinstance(x, Tensor) else None
    if reason or not isinstance(x, Tensor) or must_initialize(conv):
        return _own_forward(conv, reason, x, edge_index, edge_weight)
    normalizes = conv.normalize
    if normalizes and conv.cached and conv._cached_edge_index is None:
        options = conv.improved, conv.add_self_loops, conv.flow, x.dtype
        conv._cached_edge_index = gcn_norm(edge_index, edge_weight, x.size(0), *options)
        if edge_weight is None and not conv.improved and not torch.compiler.is_compiling():
            vars(conv._cached_edge_index[1])[FROM_DEGREES] = True
    if normalizes and conv._cached_edge_index is not None:
        # PyG then ignores the graph it is given.
        (edge_index, edge_weight), normalizes = conv._cached_edge_index, False

    def aggregate(rows: Tensor) -> Tensor:
        if not normalizes and conv.normalize and hasattr(edge_weight, FROM_DEGREES):
            return gcn_aggregate(rows, edge_index, add_self_loops=False)
        weights = (
            None
            if edge_weight is None
            else edge_weight.to(torch.promote_types(rows.dtype, torch.float32))
        )
        if not normalizes:
            return neighbor_aggregate(rows, edge_index, edge_weight=weights)
        loop_weight = 2.0 if conv.improved else 1.0
        return gcn_aggregate(
            rows,
            edge_index,
            edge_weight=weights,
            add_self_loops=conv.add_self_loops,
            loop_weight=loop_weight,
        )

    if _narrows(conv.lin):
        out = ops._finish_layer(aggregate(_project(x, [conv.lin])[0]), None, conv.bias)
    else:
        (out,) = ops._project_all(aggregate(x), [conv.lin.weight], [conv.bias])
    # Under autocast, PyG's result has the widest type among its terms.
    for term in (x if normalizes and edge_weight is None else edge_weight), conv.bias:
        out = out if term is None else out.to(torch.promote_types(out.dtype, term.dtype))
    return out


def _own_forward(conv: Any, reason: str | None, *arguments: Any) -> Any:
    """Without a reason, PyG makes lazy weights, or raises its own error."""
    return fall_back(conv, reason, *arguments) if reason else type(conv).forward(conv, *arguments)


def _sides(x: Features) -> tuple[Tensor, Tensor | None]:
    return (x, x) if isinstance(x, Tensor) else (x[0], x[1])


def _target_count(sides: tuple[Tensor, Tensor | None], size: Size) -> int:
    src, dst = sides
    if dst is not None:
        return dst.size(0)
    return src.size(0) if size is None else size[1]


def _looped(
    conv: Any, edge_index: Tensor, attr: Tensor | None, sources: int, targets: int, with_edges: bool
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """The plan, the edges if they are wanted, and `attr`, each with the layer's self loops."""
    if attr is not None and attr.size(0) != edge_index.size(1):
        raise ValueError(
            f"{type(conv).__name__}: edge_attr has {attr.size(0)} rows; expected one for each of "
            f"the {edge_index.size(1)} edges"
        )
    if not conv.add_self_loops or (attr is None and not with_edges):
        plan = plan_of(edge_index, sources, targets, conv.add_self_loops)
    else:
        plan, edge_index, kept = with_loops(edge_index, sources, targets)
        if attr is not None:
            attr, others = attr.index_select(0, kept), edge_index.narrow(1, 0, kept.size(0))
            loops = compute_loop_attr(
                others, attr, torch.sym_min(sources, targets), False, conv.fill_value
            )
            attr = torch.cat([attr, loops])
        edge_index = edge_index.clone() if with_edges else edge_index  # The plan keeps its own.
    return plan, edge_index, attr.unsqueeze(1) if attr is not None and attr.dim() == 1 else attr


def _project(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    return ops._project_all(x, [each.weight for each in layers], [each.bias for each in layers])


def _project_sides(x: Any, of_sources: list[Any], of_targets: list[Any]) -> list[Tensor]:
    if isinstance(x, Tensor):
        return _project(x, of_sources + of_targets)
    return _project(x[0], of_sources) + _project(x[1], of_targets)


def _narrows(layer: Any) -> bool:
    """A sum commutes with a projection, and is less work on the narrower side."""
    return layer.weight.size(0) < layer.weight.size(1)


def _by_head(conv: Any, rows: Tensor) -> Tensor:
    return rows.unflatten(1, (conv.heads, conv.out_channels))


def _join_heads(conv: Any, out: Tensor) -> Tensor:
    return out.flatten(1) if conv.concat else out.mean(1)


def _dropout(conv: Any) -> float:
    return conv.dropout if conv.training else 0.0
