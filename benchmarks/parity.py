"""The tables in tests/cases, on a forced path against float64. It needs nothing but PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.library import ROOT, hearth, ops

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Case = dict[str, str]
Op = Callable[..., Sequence[Tensor]]
Check = Callable[[], None]


def read_cases(table: str) -> Iterator[tuple[str, Case]]:
    lines = (ROOT / "tests" / "cases" / f"{table}.txt").read_text().splitlines()
    lines = [line for line in lines if line and not line.startswith("#")]
    for line in lines:
        yield line, dict(word.split("=") for word in f"{lines[0]} {line}".split())


def values(case: Case, device: torch.device, *shape: int, scale: float = 1) -> Tensor:
    made = torch.randn(shape, device=device) * scale
    return torch.stack([made, made], -1)[..., 0] if int(case["strided"]) else made


def random_plan(case: Case, device: torch.device) -> list[Tensor]:
    sources, targets, edges = (int(case[name]) for name in ("sources", "targets", "edges"))
    index = torch.stack([torch.randint(max(n, 1), (edges,)) for n in (sources, targets)])
    if int(case["hubs"]):
        index[0, ::3], index[1, 1::3] = 1, 2
    return list(ops.graph_plan(index.to(device), sources, targets))


def aggregate_case(case: Case, device: torch.device) -> tuple[Op, list[Tensor]]:
    plan, make = random_plan(case, device), partial(values, case, device)
    x = make(int(case["sources"]), int(case["channels"]))
    inputs = [x.round() if int(case["ties"]) else x]
    scales = []
    if int(case["factors"]):
        inputs.append(make(int(case["edges"])))
        # Halves, which are the same in every type.
        scales = [(make(int(case[side])) * 2).round() / 2 for side in ("sources", "targets")]

    def op(x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        factors = [*weights, *(scale.to(x.dtype) for scale in scales)]
        return [ops.neighbor_aggregate(x, plan, case["reduce"], *factors)]

    return op, inputs


def graph_attention_case(case: Case, device: torch.device) -> tuple[Op, list[Tensor]]:
    sources, targets, edges, heads, channels, edge_dim = (
        int(case[name]) for name in ("sources", "targets", "edges", "heads", "channels", "edge_dim")
    )
    plan, make = random_plan(case, device), partial(values, case, device)
    options = {"dropout_p": float(case["dropout"]), "with_attention": bool(int(case["attention"]))}
    keys, queries = make(sources, heads, channels), make(targets, heads, channels)
    if int(case["additive"]):
        inputs = [keys, queries, make(heads, channels, scale=channels**-0.5)]
        aggregate = partial(ops.gatv2_aggregate, negative_slope=float(case["slope"]))
    else:
        inputs = [queries, keys, make(sources, heads, channels)]
        aggregate = ops.transformer_aggregate
    if edge_dim:
        inputs += [make(edges, edge_dim), make(heads * channels, edge_dim, scale=edge_dim**-0.5)]

    def op(*t: Tensor) -> Sequence[Tensor]:
        return [out for out in aggregate(*t[:3], plan, *t[3:], **options) if out is not None]

    return op, inputs


def gat_case(case: Case, device: torch.device) -> tuple[Op, list[Tensor]]:
    sources, targets, edges, heads, channels = (
        int(case[name]) for name in ("sources", "targets", "edges", "heads", "channels")
    )
    plan = random_plan(case, device)
    make = partial(values, case, device)
    inputs = [make(sources, heads, channels)]
    inputs += [make(n, heads, scale=float(case["score_scale"])) for n in (sources, targets)]
    inputs += [make(edges, heads), make(edges)] if int(case["edge_terms"]) else []
    options = {"negative_slope": float(case["slope"]), "dropout_p": float(case["dropout"])}

    def op(*t: Tensor) -> Sequence[Tensor]:
        if int(case["attention"]):
            return list(ops.gat_aggregate_with_attention(*t[:3], plan, *t[3:], **options))
        return [ops.gat_aggregate(*t[:3], plan, *t[3:], **options)]

    return op, inputs


def attention_case(case: Case, device: torch.device) -> tuple[Op, list[Tensor]]:
    names = ("batch", "heads", "key_heads", "queries", "keys", "width")
    sizes = {letter: int(case[name]) for letter, name in zip("bhgqkd", names, strict=True)} | {
        "1": 1
    }

    def make(letters: str) -> Tensor:
        return values(case, device, *(sizes[letter] for letter in letters))

    if case["mask"] == "window":
        bounds = [None if int(case[side]) < 0 else int(case[side]) for side in ("left", "right")]
        plan = ops.window_plan(sizes["q"], sizes["k"], *bounds, device)
    else:
        plan = ops.mask_plan(make(case["mask"]) > 0.5)

    def op(*t: Tensor) -> Sequence[Tensor]:
        return [ops.sparse_attention(*t[:3], plan, *t[3:], dropout_p=float(case["dropout"]))]

    return op, [make(shape) for shape in ("bhqd", "bgkd", "bgkd", case["bias"]) if shape != "none"]


def ffn_case(case: Case, device: torch.device) -> tuple[Op, list[Tensor]]:
    tokens, width, hidden = (int(case[name]) for name in ("tokens", "width", "hidden"))
    make = partial(values, case, device)
    inputs = {
        "x": make(tokens, width),
        "w_gate_up": make(2 * hidden, width, scale=width**-0.5),
        "w_down": make(width, hidden, scale=hidden**-0.5),
    }
    inputs |= {"norm_weight": make(width)} if int(case["norm"]) else {}
    inputs |= {"b_gate_up": make(2 * hidden), "b_down": make(width)} if int(case["bias"]) else {}
    flags = {name: bool(int(case[name])) for name in ("residual", "recompute")}
    gemm = "dual" if int(case["dual"]) and device.type == "cuda" else "auto"

    def op(*t: Tensor) -> Sequence[Tensor]:
        tensors = dict(zip(inputs, t, strict=True))
        return [
            ops.gated_ffn(**tensors, **flags, activation=case["activation"], eps=1e-3, gemm=gemm)
        ]

    return op, list(inputs.values())


def rotary_case(case: Case, device: torch.device) -> tuple[Op, list[Tensor]]:
    tokens, heads, turned, width, pairs, offset = (
        int(case[name]) for name in ("tokens", "heads", "turned", "width", "pairs", "offset")
    )
    # Powers of two, so that the angles are the same in float32 and in float64.
    frequencies = 0.5 ** (torch.arange(pairs, device=device) % 12)

    def op(x: Tensor) -> Sequence[Tensor]:
        return [ops.rotary_embedding(x, frequencies, case["layout"], None, offset, turned)]

    return op, [values(case, device, 2, tokens, heads, width)]


def cross_entropy_case(case: Case, device: torch.device) -> tuple[Op, list[Tensor]]:
    tokens, width, classes = (int(case[name]) for name in ("tokens", "width", "classes"))
    make = partial(values, case, device)
    target = torch.randint(classes, (tokens,), device=device)
    if int(case["ignored"]):
        target[::3] = -100
    options = {"label_smoothing": float(case["smoothing"]), "reduction": case["reduction"]}

    def op(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
        return [ops.linear_cross_entropy(x, weight, target, bias, **options)]

    return op, [make(tokens, width), make(classes, width, scale=width**-0.5), make(classes)]


TABLES = {
    "gat": gat_case,
    "aggregate": aggregate_case,
    "graph_attention": graph_attention_case,
    "attention": attention_case,
    "ffn": ffn_case,
    "rotary": rotary_case,
    "cross_entropy": cross_entropy_case,
}


def differentiate(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [t.detach().requires_grad_() for t in inputs]
    outputs = op(*leaves)
    steps = [torch.arange(out.numel(), device=out.device).view_as(out) for out in outputs]
    grads = [((n * 37 % 33 - 16) / 16).to(out) for n, out in zip(steps, outputs, strict=True)]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, grads)]


def expect_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if b.numel() == 0:
            continue
        error = (a - b).abs().max()
        if not error <= tolerance * b.abs().max().clamp_min(1):
            raise AssertionError(f"result {index} is off by {error:.2g}")


def check_case(table: str, case: Case, dtype: torch.dtype, device: torch.device, path: str) -> None:
    op, inputs = TABLES[table](case, device)

    def run(on: Any, as_type: torch.dtype) -> list[Tensor]:
        torch.manual_seed(1)
        with hearth.force_path(on):
            results = differentiate(op, [t.to(dtype).to(as_type) for t in inputs])
        if ops.last_path()[0] != on:
            raise AssertionError(f"ran on {ops.last_path()}")
        return results

    first = run(path, dtype)
    expect_close(first, run("composite", torch.float64), TOLERANCES[dtype])
    expect_close(run(path, dtype), first, 0)


def check_tile(dtype: torch.dtype, device: torch.device) -> None:
    m = torch.randint(-3, 4, (3, 16, 16)).float()
    expect_close([ops._probe_tile(m.to(device, dtype)).cpu()], [m[0] @ m[1].T @ m[2]], 0)


def check_streams_and_capture(table: str, device: torch.device) -> None:
    """A capture fails if anything in it waits on the host, or launches on another stream."""
    op, inputs = TABLES[table](next(read_cases(table))[1], device)

    def run() -> list[Tensor]:
        with hearth.force_path("gpu"):
            return differentiate(op, inputs)

    def on_own_stream(_: int) -> list[Tensor]:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            return [t.cpu() for t in [run() for _ in range(20)][-1]]

    expected = [t.cpu() for t in run()]
    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(on_own_stream, range(2)):
            expect_close(results, expected, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        captured = run()
    for result in captured:
        result.zero_()
    graph.replay()
    expect_close([t.cpu() for t in captured], expected, 0)


def checks(device: torch.device) -> Iterator[tuple[str, Check]]:
    gpu = device.type == "cuda"
    for dtype in TOLERANCES:
        if gpu:
            yield f"tile product, {dtype}", partial(check_tile, dtype, device)
        for table in TABLES:
            for line, case in read_cases(table):
                if gpu and table == "attention" and int(case["width"]) > 256:
                    continue  # The GPU kernel refuses these heads.
                check = partial(check_case, table, case, dtype, device, "gpu" if gpu else "cpu")
                yield f"{table}, {dtype}, {line}", check
    for table in TABLES if gpu else []:
        yield f"{table}, streams and capture", partial(check_streams_and_capture, table, device)


def run_all(device: torch.device) -> int:
    """Prints each failure and a summary, and returns the number of failures."""
    passed = failed = 0
    for name, check in checks(device):
        try:
            check()
            passed += 1
        except (AssertionError, RuntimeError) as error:
            failed += 1
            print(f"- FAILED {name}: {str(error).splitlines()[0]}")
    print(f"\nCases: {passed} passed, {failed} failed")
    return failed


if __name__ == "__main__":
    import sys

    sys.exit(min(run_all(torch.device(sys.argv[1])), 1))
