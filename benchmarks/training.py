"""Runs the benchmarks whose peers are in LibTorch's C++ API."""

import subprocess
import sys

import torch

from benchmarks.harness import Setup
from benchmarks.library import BUILD_DIR


def run(setup: Setup) -> None:
    arguments = [setup.device, torch.get_num_threads(), setup.seconds, int(setup.quick)]
    sys.stdout.flush()
    subprocess.run([BUILD_DIR / "bin" / "hearth_training_bench", *map(str, arguments)], check=True)
