"""Runs the benchmarks whose peers are in LibTorch's C++ API."""

import subprocess
import sys
import tempfile

import torch

from benchmarks.harness import Setup
from benchmarks.library import BUILD_DIR


def run(setup: Setup) -> None:
    arguments = [setup.device, torch.get_num_threads(), setup.seconds, int(setup.quick)]
    sys.stdout.flush()
    subprocess.run([BUILD_DIR / "bin" / "hearth_training_bench", *map(str, arguments)], check=True)


def checkpoint(setup: Setup) -> None:
    model_mib = 16 if setup.quick else 1024
    sys.stdout.flush()
    # The system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=BUILD_DIR) as folder:
        program = BUILD_DIR / "bin" / "hearth_checkpoint_bench"
        subprocess.run([program, str(model_mib), folder], check=True)
