"""The ops of commit 836c9bd. A schema may gain arguments at its end, if they have defaults."""

import pytest
import torch

from benchmarks.library import hearth, ops

GAT_ARGUMENTS = (
    "(Tensor x, Tensor score_src, Tensor score_dst, Tensor[] plan, Tensor? edge_score=None, "
    "Tensor? edge_weight=None, float negative_slope=0.2, float dropout_p=0.0)"
)
SCHEMAS = [
    "graph_plan(Tensor edge_index, int num_src, int num_dst) -> Tensor[]",
    f"gat_aggregate{GAT_ARGUMENTS} -> Tensor",
    f"gat_aggregate_with_attention{GAT_ARGUMENTS} -> (Tensor, Tensor)",
    "mask_plan(Tensor mask) -> Tensor[]",
    "window_plan(int q_len, int k_len, int? left, int? right, Device? device=None) -> Tensor[]",
    "sparse_attention(Tensor q, Tensor k, Tensor v, Tensor[] plan, Tensor? bias=None, "
    "float? scale=None, float dropout_p=0.0) -> Tensor",
    "gated_ffn(Tensor x, Tensor w_gate_up, Tensor w_down, Tensor? norm_weight=None, "
    'bool residual=False, str activation="silu", float eps=1e-06, bool recompute=False, '
    'Tensor? b_gate_up=None, Tensor? b_down=None, str gemm="auto") -> Tensor',
    "fused_rms_norm(Tensor x, Tensor weight, float eps=1e-06) -> Tensor",
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float eps=1e-06) -> (Tensor, Tensor)",
    "force_path(str path) -> str",
    "last_path() -> (str, str)",
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.partition("(")[0])
def test_an_op_takes_its_released_arguments(schema):
    today = getattr(ops, schema.partition("(")[0]).default._schema
    assert today.is_backward_compatible_with(torch._C.parse_schema(f"hearth::{schema}")), today


@pytest.mark.parametrize("path", ["auto", "cpu", "gpu", "composite", "libtorch"])
def test_the_paths_keep_their_names(path):
    with hearth.force_path(path):
        assert ops.force_path("auto") == path
