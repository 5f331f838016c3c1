"""What needs a Python of its own."""

import os
import re
import shutil
import subprocess
import sys

import torch

from benchmarks.library import BUILD_DIR, ROOT, hearth

PACKAGE = BUILD_DIR / "python" / "hearth"
LIBRARY = hearth._build.LIBRARY


def run_python(code, folder):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_another_pytorch_is_named_before_the_library_loads(tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / "hearth", ignore=shutil.ignore_patterns(LIBRARY))
    (package / LIBRARY).write_text("This is no library.")
    broken = run_python("import hearth", tmp_path)
    assert "ImportError: Hearth's library does not load" in broken.stderr
    record = package / "_build.py"
    record.write_text(record.read_text().replace(torch.__version__, "2.0.1+older"))
    other = run_python("import hearth", tmp_path)
    assert f"built for PyTorch 2.0.1+older, but this is PyTorch {torch.__version__}" in other.stderr
    for done in broken, other:
        assert done.returncode == 1
        assert "pip install --no-build-isolation" in done.stderr


def test_the_library_compiles_without_the_package(tmp_path):
    code = f"""
import sys, torch
torch.ops.load_library({str(BUILD_DIR / "lib" / LIBRARY)!r})
ops = torch.ops.hearth

def run(x, index, keep):
    x = ops.neighbor_aggregate(x, ops.graph_plan(index, len(x), len(x)))[None, None]
    x = ops.sparse_attention(x, x, x, ops.mask_plan(keep))
    return ops.sparse_attention(x, x, x, ops.window_plan(x.size(2), x.size(2), 5, 0))

compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
for n in 30, 77:
    arguments = torch.randn(n, 8), torch.randint(n, (2, 3 * n)), torch.rand(n, n) < 0.5
    torch.testing.assert_close(compiled(*arguments), run(*arguments))
assert "hearth" not in sys.modules
"""
    done = run_python(code, tmp_path)
    assert done.returncode == 0, done.stderr


def test_ddp(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.package.ddp_rank"]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], cwd=ROOT, env=environment)
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_the_examples_of_the_manual_run():
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL
    )
    names = {}
    for block in blocks:
        exec(block, names)
    assert names["report"].replaced
