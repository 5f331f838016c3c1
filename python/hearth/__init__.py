"""Hearth's fused kernels for PyTorch: functions on tensors, and `patch` for whole models."""

from hearth._attention import sparse_attention
from hearth._build import VERSION as __version__
from hearth._graphs import (
    clear_graph_plans,
    gat_aggregate,
    gat_aggregate_with_attention,
    gatv2_aggregate,
    gatv2_aggregate_with_attention,
    gcn_aggregate,
    neighbor_aggregate,
    transformer_aggregate,
    transformer_aggregate_with_attention,
)
from hearth._language import (
    Llama3Scaling,
    add_rms_norm,
    fused_rms_norm,
    gated_activation,
    gated_ffn,
    linear_cross_entropy,
    mixed_linear,
    rotary_embedding,
)
from hearth._mask import AttentionMask
from hearth._patch import patch, unpatch
from hearth._patch.report import FallbackWarning, PatchReport
from hearth._paths import PathReport, force_path, record_paths

__all__ = [
    "AttentionMask",
    "FallbackWarning",
    "Llama3Scaling",
    "PatchReport",
    "PathReport",
    "__version__",
    "add_rms_norm",
    "clear_graph_plans",
    "force_path",
    "fused_rms_norm",
    "gat_aggregate",
    "gat_aggregate_with_attention",
    "gated_activation",
    "gated_ffn",
    "gatv2_aggregate",
    "gatv2_aggregate_with_attention",
    "gcn_aggregate",
    "linear_cross_entropy",
    "mixed_linear",
    "neighbor_aggregate",
    "patch",
    "record_paths",
    "rotary_embedding",
    "sparse_attention",
    "transformer_aggregate",
    "transformer_aggregate_with_attention",
    "unpatch",
]
