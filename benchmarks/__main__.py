"""Times Hearth beside its peers, with equal threads and checked results, and prints Markdown."""

import argparse
import importlib
import os
import subprocess
import sys
import warnings

SUITES = {
    "gat": ("gat", "named_shapes"),
    "gat-sweep": ("gat", "sweep"),
    "dgl": ("gat_dgl", "run"),
    "gnn": ("gnn", "layers"),
    "gnn-aggregation": ("gnn", "aggregations"),
    "gnn-ten-times": ("gnn", "ten_times"),
    "sampling": ("sampling", "run"),
    "attention": ("attention", "named_shapes"),
    "attention-sweep": ("attention", "sweep"),
    "ffn": ("ffn", "named_shapes"),
    "ffn-sweep": ("ffn", "sweep"),
    "targets": ("targets", "run"),
    "shapes": ("shapes", "run"),
    "ten-times": ("shapes", "ten_times"),
    "lm-step": ("ffn", "training_step"),
    "loss": ("loss", "run"),
    "finetune": ("finetune", "steps"),
    "lora": ("finetune", "lora_steps"),
    "token": ("finetune", "tokens"),
    "patch-pyg": ("patched", "graph_layers"),
    "patch-lm": ("patched", "language_model"),
    "shakespeare": ("ffn", "shakespeare"),
    "cora": ("cora", "run"),
    "dbn": ("dbn", "run"),
    "training": ("training", "run"),
    "checkpoint": ("training", "checkpoint"),
    "distributed": ("distributed", "run"),
}

# glibc gives large freed blocks back to the system, so each step pays to touch fresh pages. That
# costs the peers more than Hearth, and so every comparison also runs with freed memory kept.
HEAPS = {
    "default": "",
    "kept": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}",
}


def run_here(args: argparse.Namespace) -> None:
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Silences the profiler that measures memory.
    import torch

    from benchmarks.harness import Setup

    warnings.simplefilter("ignore")
    if args.threads:
        torch.set_num_threads(args.threads)
    setup = Setup(torch.device(args.device), args.seconds, args.quick, not args.no_compile)
    threads = torch.get_num_threads()
    print(f"\n## {args.device}, {threads} threads, {args.heap} heap, torch {torch.__version__}")
    for suite in args.suites or SUITES:
        torch.manual_seed(0)
        module, function = SUITES[suite]
        getattr(importlib.import_module(f"benchmarks.{module}"), function)(setup)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--heap", choices=[*HEAPS, "both"], default="both")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=3, help="to time each comparison")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; the figures mean nothing")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    if os.environ.get("GLIBC_TUNABLES", "") == HEAPS.get(args.heap):
        run_here(args)
        return
    for heap in HEAPS if args.heap == "both" else [args.heap]:
        command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--heap", heap]
        if status := subprocess.call(command, env=os.environ | {"GLIBC_TUNABLES": HEAPS[heap]}):
            sys.exit(status)


if __name__ == "__main__":
    main()
