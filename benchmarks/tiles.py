"""Times the attention kernels of one build, as rows of ./dev gpu-check's table of tile shapes."""

import argparse
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchmarks.attention import Problem, Rule, in_window
from benchmarks.harness import Setup, Table, check_same
from benchmarks.library import hearth

LENGTH = 4096
MASKS: dict[str, Rule] = {"causal": lambda i, j: j <= i, "window of 256": in_window}


def time_both_ways(problem: Problem, rule: Rule) -> dict[str, float]:
    """Checks the results first, since no other stage tests the builds of the other shapes."""
    mask = problem.mask(rule)
    attend = partial(hearth.sparse_attention, mask=hearth.AttentionMask(mask))
    check_same(problem.both_ways(attend)(), problem.both_ways(sdpa, mask)(), 2e-2)
    out = attend(*problem.inputs)
    return problem.setup.time(
        {
            "forward": lambda: attend(*problem.inputs),
            "backward": lambda: torch.autograd.grad(
                out, problem.inputs, problem.grad, retain_graph=True
            ),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label", help="of the build in HEARTH_BUILD_DIR")
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    setup = Setup(args.device, args.seconds, args.quick, compile=False)
    on_cpu = args.device.type == "cpu"
    dtype = torch.bfloat16 if not on_cpu and setup.has_bfloat16() else None
    with hearth.force_path("cpu" if on_cpu else "gpu"):
        for width in (64, 128):
            for name, rule in MASKS.items():
                times = time_both_ways(Problem(setup, LENGTH, width, dtype), rule)
                Table.row(width, name, args.label, times["forward"], times["backward"])


if __name__ == "__main__":
    main()
