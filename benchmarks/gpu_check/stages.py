"""The stages of ./dev gpu-check. Each builds what it needs, so each can run alone."""

import importlib.util
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.build import Build
from benchmarks.gpu_check.report import Deadline, Skip
from benchmarks.gpu_check.runtime import run_tests
from benchmarks.gpu_check.trainers import compare_with_cpu

# The values of HEARTH_TILE_SHAPES besides the default, "table".
OTHER_TILE_SHAPES = ("narrow", "short")
MODELS_BRIDGE = "hearth_models_bridge"


@dataclass(frozen=True)
class Check:
    device: str
    build: Build
    data: Path
    quick: bool

    def need_a_build(self) -> None:
        if self.build.arguments is None:
            raise Skip("The folder is used as it is.")

    def build_ops(self, deadline: Deadline) -> str:
        self.need_a_build()
        self.build.ops(deadline)
        return ""

    def parity(self, deadline: Deadline) -> str:
        self.build.ops(deadline)
        return deadline.run("Parity", sys.executable, "-m", "benchmarks.parity", self.device)

    def build_runtime(self, deadline: Deadline) -> str:
        self.need_a_build()
        self.build.make(deadline, ["hearth_tests", "train_gat", "train_lm", MODELS_BRIDGE])
        return ""

    def runtime(self, deadline: Deadline) -> str:
        self.build.make(deadline, ["hearth_tests"])
        return run_tests(deadline, self.build.folder / "bin" / "hearth_tests", self.device)

    def trainers(self, deadline: Deadline) -> str:
        self.build.make(deadline, ["train_gat", "train_lm"])
        return compare_with_cpu(deadline, self.build.folder / "bin", self.device, self.data)

    def timing_options(self) -> list[str]:
        length = ["--seconds", "0.1", "--quick"] if self.quick else ["--seconds", "1"]
        return ["--device", self.device, *length]

    def time_suite(
        self, deadline: Deadline, suite: str, peer: str = "torch", needs_models: bool = False
    ) -> str:
        if not importlib.util.find_spec(peer):
            raise Skip(f"{peer} is not installed.")
        self.build.ops(deadline)
        if needs_models:
            self.build.make(deadline, [MODELS_BRIDGE])
        options = [*self.timing_options(), "--heap", "default"]
        options += ["--no-compile"] if self.device == "cpu" else []
        return deadline.run(f"Timing {suite}", sys.executable, "-m", "benchmarks", *options, suite)

    def builds_by_tile_shapes(self, deadline: Deadline) -> dict[str, Build]:
        """A build of the kernels keeps few cores busy, so those of all shapes run side by side."""
        builds = {"table" if self.build.arguments else "as built": self.build}
        if self.build.arguments and self.device != "cpu":
            for shapes in OTHER_TILE_SHAPES:
                arguments = [*self.build.arguments, f"-DHEARTH_TILE_SHAPES={shapes}"]
                builds[shapes] = Build(self.build.folder / f"tiles-{shapes}", arguments)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda build: build.ops(deadline), builds.values()))
        return builds

    def build_tiles(self, deadline: Deadline) -> str:
        self.need_a_build()
        return f"Built {', '.join(self.builds_by_tile_shapes(deadline))}"

    def time_tiles(self, deadline: Deadline) -> str:
        rows = []
        for shapes, build in self.builds_by_tile_shapes(deadline).items():
            command = ["env", f"HEARTH_BUILD_DIR={build.folder}", sys.executable]
            command += ["-m", "benchmarks.tiles", shapes, *self.timing_options()]
            output = deadline.run(f"Timing the tile shapes {shapes}", *command)
            rows += [line for line in output.splitlines() if line.startswith("|")]
        header = "| Head size | Mask | Tile shapes | Forward ms | Backward ms |"
        return "\n".join([header, "|---|---|---|---|---|", *sorted(rows)])


# In the order in which they run: correctness before timings.
STAGES: dict[str, Callable[[Check, Deadline], str]] = {
    "build-ops": Check.build_ops,
    "parity": Check.parity,
    "build-runtime": Check.build_runtime,
    "runtime": Check.runtime,
    "trainers": Check.trainers,
    "time-targets": partial(Check.time_suite, suite="targets"),
    "time-attention": partial(Check.time_suite, suite="attention"),
    "time-gat": partial(Check.time_suite, suite="gat", peer="torch_geometric"),
    "time-gnn": partial(Check.time_suite, suite="gnn", peer="torch_geometric"),
    "time-ffn": partial(Check.time_suite, suite="ffn"),
    "time-loss": partial(Check.time_suite, suite="loss"),
    "time-finetune": partial(
        Check.time_suite, suite="finetune", peer="transformers", needs_models=True
    ),
    "build-tiles": Check.build_tiles,
    "time-tiles": Check.time_tiles,
}
