"""On MPS every op takes its composite path, so each of LibTorch's ops there needs an MPS kernel.

The paths run on the CPU here, and what they call is looked up in LibTorch's table of kernels: that
of the macOS wheel in HEARTH_MPS_WHEEL, or else of this PyTorch, since every platform ships it.
"""

import os
import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import parity
from benchmarks.library import hearth, ops

CPU = torch.device("cpu")
SITE = Path(os.environ.get("HEARTH_MPS_WHEEL") or Path(torchgen.__file__).parents[1])


def read_ops_with_mps_kernels():
    table = (SITE / "torchgen/packaged/ATen/native/native_functions.yaml").read_text()
    entries = dict(re.findall(r"^- func: ([\w.]+)\(.*\n((?:(?:  .*|#.*)?\n)*)", table, re.M))

    def runs_on_mps(name):
        """An op with no list of kernels is composite. A structured one shares its delegate's."""
        keys = re.findall(r"\w+", " ".join(re.findall(r"^    ([\w, ]+):", entries[name], re.M)))
        if "MPS" in keys or any(re.fullmatch(r"Composite\w+Autograd(NonF\w+)?", k) for k in keys):
            return True
        delegate = re.search(r"structured_delegate: ([\w.]+)", entries[name])
        return runs_on_mps(delegate[1]) if delegate else not keys

    return {name for name in entries if runs_on_mps(name)}


ON_MPS = read_ops_with_mps_kernels()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.in_float64 = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace == "aten":
            self.ops.add(op.name().removeprefix("aten::"))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
                self.in_float64.add(op.name())
        return result


def table_calls(table):
    for _, case in parity.read_cases(table):
        yield parity.TABLES[table](case, CPU)


def norm_calls():
    x, weight = torch.randn(2, 5, 8), torch.randn(8)
    yield lambda *t: [hearth.fused_rms_norm(*t)], [x[0], weight]
    yield lambda *t: list(hearth.add_rms_norm(*t)), [*x, weight]
    yield lambda t: [hearth.gated_activation(t)], [x[0]]
    yield lambda *t: [hearth.mixed_linear(*t)], [*x]


def test_the_table_tells_ops_with_a_kernel_from_those_without():
    assert {"add.Tensor", "mm", "index_select", "where.self", "linear"} <= ON_MPS
    assert not {"cudnn_convolution", "_efficient_attention_forward", "_cslt_compress"} & ON_MPS


@pytest.mark.parametrize("table", [*parity.TABLES, "norm"])
def test_every_op_of_a_composite_path_has_an_mps_kernel(table):
    calls = Calls()
    for op, inputs in norm_calls() if table == "norm" else table_calls(table):
        with hearth.force_path("composite"), calls:
            parity.differentiate(op, inputs)
        assert ops.last_path()[0] == "composite"
    assert len(calls.ops) > 10
    assert calls.ops - ON_MPS == set()
    assert calls.in_float64 == set()
