"""How fast `hearth data` streams DBN bars, and in how much memory."""

import json
import os
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Setup, Table
from benchmarks.library import BUILD_DIR

CHUNK = 100_000


def write_bars(file: Path, chunks: int) -> int:
    """Random walks of 100 instruments. Returns the volume."""
    random = np.random.default_rng(0)
    fixed = bytes(45) + struct.pack("<H", 71) + bytes(57 + 16)
    volume = 0
    with file.open("wb") as out:
        out.write(b"DBN\3" + struct.pack("<I", len(fixed)) + fixed)
        for chunk in range(chunks):
            words = np.empty((CHUNK, 7), np.int64)
            index = chunk * CHUNK + np.arange(CHUNK)
            words[:, 0] = 14 | 0x20 << 8 | (index % 100) << 32
            words[:, 1] = (1_700_000_000 + index // 100) * 10**9
            ticks = random.integers(-2, 3, CHUNK).cumsum()[:, None] + random.integers(
                4, size=(CHUNK, 4)
            )
            words[:, 2:6] = (20_000 + ticks) * 250_000_000
            words[:, 6] = random.integers(1000, size=CHUNK)
            volume += int(words[:, 6].sum())
            out.write(words.tobytes())
    return volume


def read(file: Path, volume: int) -> tuple[float, float]:
    """The program's seconds and peak MiB."""
    start = time.perf_counter()
    command = [str(BUILD_DIR / "bin" / "hearth"), "data", str(file), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak = 0
        while os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak = int(status[0]) if status else peak
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if json.loads(process.communicate()[0])["volume"] != volume:
            raise AssertionError("the volume differs")
    return seconds, peak / 1024


def run(setup: Setup) -> None:
    table = Table(
        "DBN, with the program's start", "File", "Bars", "Million bars a second", "Peak MiB"
    )
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder) / "bars.dbn"
        for chunks in (setup.size(30), setup.size(300)):
            volume = write_bars(plain, chunks)
            subprocess.run(["zstd", "--quiet", "--force", plain], check=True)
            for file in (plain, plain.with_suffix(".dbn.zst")):
                seconds, peaks = zip(*(read(file, volume) for _ in range(3)), strict=True)
                rate = chunks * CHUNK / statistics.median(seconds) / 1e6
                table.row(file.name, chunks * CHUNK, rate, max(peaks))
