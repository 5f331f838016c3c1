"""The functions against plain PyTorch and PyG."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter, softmax

import hearth
from hearth import AttentionMask
from tests.package.support import assert_same, kernels_in, leaves, random_edges

QUERIES, KEYS = 70, 150
P, J = torch.arange(KEYS - QUERIES, KEYS)[:, None], torch.arange(KEYS)
IDS = torch.stack([J // 40, J // 65])
LENGTHS = torch.tensor([100, 7])
LAYOUT = torch.arange(5 * 10).view(5, 10) % 3 == 0
SCATTERED = (P * 7 + J * J) % 5 < 2

MASKS = {
    "none": (lambda: None, J >= 0),
    "causal": (AttentionMask.causal, J <= P),
    "top left": (lambda: AttentionMask.causal("top_left"), P - P[0] >= J),
    "window": (lambda: AttentionMask.window(20, 3), (J >= P - 20) & (J <= P + 3)),
    "dilated": (lambda: AttentionMask.dilated(3), (P - J) % 3 == 0),
    "neighborhood": (
        lambda: AttentionMask.neighborhood_2d(15, 3, 5),
        ((P // 15 - J // 15).abs() <= 1) & ((P % 15 - J % 15).abs() <= 2),
    ),
    "shifted neighborhood": (
        lambda: AttentionMask.neighborhood_2d(15, 3, 5, "shift"),
        (((P // 15).clamp(1, 8) - J // 15).abs() <= 1)
        & (((P % 15).clamp(2, 12) - J % 15).abs() <= 2),
    ),
    "strided": (lambda: AttentionMask.strided(16, 2), J % 16 >= 14),
    "global": (lambda: AttentionMask.global_tokens([1, 99]), (J == 1) | (J == 99) | (P == 99)),
    "documents": (lambda: AttentionMask.documents(IDS), (IDS[:, P] == IDS[:, None])[:, None]),
    "padding": (lambda: AttentionMask.key_padding(LENGTHS), LENGTHS.view(2, 1, 1, 1) > J),
    "blocks": (lambda: AttentionMask.blocks(LAYOUT, 16), LAYOUT[(P - P[0]) // 16, J // 16]),
    "array": (lambda: AttentionMask(SCATTERED), SCATTERED),
    "bool tensor": (lambda: SCATTERED, SCATTERED),
    "mask_mod": (
        lambda: lambda b, h, i, j: (i + h >= j) & (j > b),
        (P - P[0] + torch.arange(4).view(4, 1, 1) >= J) & (torch.arange(2).view(2, 1, 1, 1) < J),
    ),
    "combined": (
        lambda: AttentionMask.causal() & (AttentionMask.window(9, None) | AttentionMask(SCATTERED)),
        (J <= P) & ((J >= P - 9) | SCATTERED),
    ),
}  # fmt: skip


def attention_inputs():
    return leaves((2, 4, QUERIES, 8), (2, 2, KEYS, 8), (2, 2, KEYS, 8))


@pytest.mark.parametrize("name", MASKS)
def test_attention_matches_sdpa(name):
    make, keep = MASKS[name]
    inputs = attention_inputs()
    with hearth.force_path("cpu"), hearth.record_paths() as reports:
        out = hearth.sparse_attention(*inputs, make())
    assert kernels_in(reports) == {"sparse_attention"}
    keep = keep.expand(2, 4, QUERIES, KEYS)
    assert_same(out, F.scaled_dot_product_attention(*inputs, keep, enable_gqa=True), inputs)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_block_mask_gives_what_flex_attention_does():
    blocks = create_block_mask(lambda b, h, i, j: j <= 2 * i, None, None, QUERIES, KEYS, "cpu")
    inputs = [each.detach() for each in attention_inputs()]
    assert_close(
        hearth.sparse_attention(*inputs, blocks, scale=0.3),
        flex_attention(*inputs, block_mask=blocks, scale=0.3, enable_gqa=True),
    )


def test_a_mask_keeps_its_values_and_a_tensor_is_read_on_each_call():
    inputs, keep = attention_inputs(), SCATTERED.clone()
    mask = AttentionMask(keep)
    first = hearth.sparse_attention(*inputs, keep)
    keep.numpy()[:, 5:] = False
    for same in mask, copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)):
        assert_close(hearth.sparse_attention(*inputs, same), first)
    assert not torch.allclose(hearth.sparse_attention(*inputs, keep), first)


def test_a_mask_describes_itself():
    mask = AttentionMask.window(20, 3)
    keep = MASKS["window"][1]
    assert torch.equal(mask.to_dense(QUERIES, KEYS)[0, 0], keep)
    assert mask.density(QUERIES, KEYS) == pytest.approx(keep.float().mean().item())
    assert AttentionMask.causal().picture(2, 2).endswith("#.\n##\n")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AttentionMask.dilated(0), "step is 0"),
        (lambda: AttentionMask.neighborhood_2d(8, 3, 3, "wrap"), "border is 'wrap'"),
        (lambda: AttentionMask.window(2.5, 0), "2.5 is no size"),
        (lambda: AttentionMask.global_tokens(torch.tensor([False, True])), "False is no size"),
        (lambda: AttentionMask.causal() and AttentionMask(), "no truth value"),
        (lambda: AttentionMask.causal("left"), "alignment is 'left'"),
        (lambda: AttentionMask.documents([1, 2]), "ids is a list"),
        (lambda: AttentionMask(torch.ones(3, 3)), "has type Float"),
        (lambda: AttentionMask() & SCATTERED, "cannot combine with a Tensor"),
        (lambda: hearth.sparse_attention(*attention_inputs(), "causal"), "mask is a str"),
        (lambda: hearth.sparse_attention(*attention_inputs(), SCATTERED.T), "150"),
        (lambda: hearth.neighbor_aggregate(torch.ones(3, 2), torch.tensor([[0], [3]])), "3"),
        (lambda: hearth.gcn_aggregate(torch.ones(3, 2), torch.ones(2, 1)), "has type Float"),
        (lambda: hearth.patch(print), "expected a torch.nn.Module"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call()


SOURCES, TARGETS = 40, 25


def weighted_sum(scores, messages, index):
    weights = softmax(scores, index[1], num_nodes=TARGETS)
    return scatter(weights[..., None] * messages, index[1], dim_size=TARGETS), weights


def test_gat_matches_pyg():
    j, i = index = random_edges(SOURCES, TARGETS)
    inputs = x, src, dst, edge = leaves((SOURCES, 2, 5), (SOURCES, 2), (TARGETS, 2), (900, 2))
    expected, weights = weighted_sum(F.leaky_relu(src[j] + dst[i] + edge, 0.1), x[j], index)
    arguments, options = (x, src, dst, index), {"edge_score": edge, "negative_slope": 0.1}
    assert_same(hearth.gat_aggregate(*arguments, **options), expected, inputs)
    assert_close(hearth.gat_aggregate_with_attention(*arguments, **options), (expected, weights))


@pytest.mark.parametrize("kind", ["gatv2", "transformer"])
def test_the_other_attentions_match_pyg(kind):
    j, i = index = random_edges(SOURCES, TARGETS)
    third = (2, 5) if kind == "gatv2" else (SOURCES, 2, 5)
    inputs = leaves((SOURCES, 2, 5), (TARGETS, 2, 5), third, (900, 3), (10, 3))
    src, dst, other, attr, projection = inputs
    edge = (attr @ projection.T).view(-1, 2, 5)
    if kind == "gatv2":
        arguments = src, dst, other, index
        scores, messages = (F.leaky_relu(src[j] + dst[i] + edge, 0.2) * other).sum(-1), src[j]
    else:
        arguments = dst, src, other, index
        scores, messages = (dst[i] * (src[j] + edge)).sum(-1) / 5**0.5, other[j] + edge
    expected = weighted_sum(scores, messages, index)
    options = {"edge_attr": attr, "edge_projection": projection}
    both = getattr(hearth, f"{kind}_aggregate_with_attention")(*arguments, **options)
    assert_close(both, expected, rtol=1e-4, atol=1e-4)
    assert_same(getattr(hearth, f"{kind}_aggregate")(*arguments, **options), expected[0], inputs)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_neighbor_aggregate_matches_pyg(reduce):
    index, (x,) = random_edges(SOURCES, TARGETS), leaves((SOURCES, 5))
    expected = scatter(x[index[0]], index[1], dim_size=TARGETS, reduce=reduce)
    assert_same(hearth.neighbor_aggregate(x, index, reduce, num_targets=TARGETS), expected, [x])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gcn_matches_pyg(weighted, dtype):
    index, (x,) = random_edges(SOURCES, SOURCES), leaves((SOURCES, 5))
    weight = torch.rand(900) if weighted else None
    (j, i), factors = gcn_norm(index, weight, SOURCES)
    expected = scatter(factors[:, None] * x[j], i)
    assert_same(hearth.gcn_aggregate(x, index.to(dtype), edge_weight=weight), expected, [x])


def test_a_graph_is_planned_once_and_again_when_it_changes():
    def plan():
        return hearth._graphs.plan_of(index, SOURCES, SOURCES)[0]

    index, x = random_edges(SOURCES, SOURCES), torch.randn(SOURCES, 3)
    first = plan()
    assert plan() is first
    index.numpy()[1, 450] += 1  # The version counter does not see this.
    assert_close(hearth.neighbor_aggregate(x, index), scatter(x[index[0]], index[1]))
    second = plan()
    hearth.clear_graph_plans()
    assert plan() is not second


def test_the_language_functions_match_pytorch():
    inputs = leaves((2, 9, 8), (8,), (12, 8), (8, 6), (11, 8))
    x, norm, gate_up, down, head = inputs
    target = torch.randint(11, (2, 9))
    normed = F.rms_norm(x, (8,), norm, 1e-3)
    gate, up = F.linear(normed, gate_up).chunk(2, -1)
    hidden = x + F.linear(F.gelu(gate) * up, down)
    expected = F.cross_entropy(F.linear(hidden, head).mT, target, label_smoothing=0.1)

    ours = hearth.gated_ffn(x, gate_up, down, norm, residual=True, activation="gelu", eps=1e-3)
    assert_same(
        hearth.linear_cross_entropy(ours, head, target, label_smoothing=0.1), expected, inputs
    )
    assert_close(hearth.fused_rms_norm(x, norm, 1e-3), normed)
    assert_close(hearth.add_rms_norm(x / 2, x / 2, norm, 1e-3), (normed, x))
    assert_close(hearth.gated_activation(hearth.mixed_linear(normed, gate_up)), F.silu(gate) * up)


def test_rotary_embedding_matches_transformers():
    from transformers import LlamaConfig
    from transformers.models.llama import modeling_llama as llama

    from tests.models.tiny import LLAMA3

    x = torch.randn(2, 9, 3, 16)
    angles = llama.LlamaRotaryEmbedding(LlamaConfig(head_dim=16, rope_parameters=dict(LLAMA3)))
    expected = llama.apply_rotary_pos_emb(x, x, *angles(x, torch.arange(5, 14)[None]), 2)[0]
    scaling = hearth.Llama3Scaling(original_context=64)
    assert_close(
        hearth.rotary_embedding(x, "halves", base=500, scaling=scaling, offset=5), expected
    )
    given = {"frequencies": angles.inv_freq, "positions": torch.arange(5, 14)}
    assert_close(hearth.rotary_embedding(x, "halves", **given), expected)


def test_each_public_name_is_documented():
    for name in set(hearth.__all__) - {"__version__"}:
        assert inspect.getdoc(getattr(hearth, name)), name
