"""./dev gpu-check. It starts before Hearth is built, so nothing here imports benchmarks.library."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
