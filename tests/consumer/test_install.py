import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.library import BUILD_DIR, ROOT

SOURCE = ROOT / "tests" / "consumer"
TRAINERS = {
    "train_gat": ["--epochs"],
    "train_gnn": ["--model", "gcn", "--epochs"],
    "train_lm": ["--steps"],
    "train_stock_gnn": ["--epochs"],
}
# Each takes half a minute to compile, so only ./dev release-check builds them all.
BUILDS_ALL = bool(os.environ.get("HEARTH_TEST_ALL_EXAMPLES"))
BUILT_TRAINERS = list(TRAINERS) if BUILDS_ALL else ["train_gat"]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed(folder):
    run("cmake", "--install", BUILD_DIR, "--prefix", folder / "first")
    return folder / "first"


def unpacked(folder):
    run("cpack", "--config", BUILD_DIR / "CPackConfig.cmake", "-B", folder / "package")
    (archive,) = (folder / "package").glob("hearth-*-torch2.*.tar.gz")
    run("tar", "-xf", archive, "-C", folder)
    shutil.rmtree(folder / "package")
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.mark.parametrize("obtain", [installed, unpacked])
def test_the_readme_program_trains_against_a_moved_prefix(obtain, tmp_path):
    prefix = shutil.move(obtain(tmp_path), tmp_path / "moved here")
    assert "Settings" in run(prefix / "bin" / "hearth", "info")
    run("cmake", "-S", SOURCE, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    losses = [float(line) for line in run(tmp_path / "build" / "app").split()]
    assert len(losses) == 100
    assert losses[-1] < 0.8 * losses[0]


def included_files(compilation):
    words = shlex.split(compilation["command"])
    rule = run(*words[: words.index("-o")], "-M", compilation["file"])
    return {Path(name).resolve() for name in shlex.split(rule.replace("\\\n", " "))[1:]}


def test_a_copy_of_the_examples_trains_against_a_moved_prefix(tmp_path, monkeypatch):
    prefix = shutil.move(installed(tmp_path), tmp_path / "moved here")
    copy = shutil.move(prefix / "share" / "doc" / "hearth" / "examples", tmp_path / "my examples")
    build = tmp_path / "build"
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))  # So that the next run finds these objects.
    monkeypatch.setenv("CXXFLAGS", os.environ.get("CXXFLAGS", "") + " -O0")
    configure = ("cmake", "-S", copy, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")

    without = subprocess.run(
        [*configure, "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"], capture_output=True, check=False
    )
    assert b"CLI11 was not found" in without.stderr
    run(*configure, "-UCMAKE_DISABLE_FIND_PACKAGE_CLI11", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")

    compilations = json.loads((build / "compile_commands.json").read_text())
    assert {Path(entry["file"]).stem for entry in compilations} == {*TRAINERS, "finetune_lm"}
    for compilation in compilations:
        files = included_files(compilation)
        assert prefix.resolve() / "include" / "hearth" / "hearth.hpp" in files
        for folder in ("examples", "include", "kernels", "src"):
            assert not [file for file in files if file.is_relative_to(ROOT / folder)]
    assert not [file for file in copy.rglob("*.?pp") if "hearth::detail" in file.read_text()]

    run("cmake", "--build", build, "--target", "all" if BUILDS_ALL else "train_gat")
    if BUILDS_ALL:
        assert "--model" in run(build / "finetune_lm", "--help")
    for trainer in BUILT_TRAINERS:
        short, longer = (
            json.loads(run(build / trainer, *TRAINERS[trainer], length, "--json"))
            for length in ("1", "10")
        )
        assert longer["validation_loss"] < short["validation_loss"]


def test_the_manual_shows_this_project():
    pages = "".join(p.read_text() for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert (SOURCE / "main.cpp").read_text() in pages
    ours = {line.strip() for line in (SOURCE / "CMakeLists.txt").read_text().splitlines()}
    shown = "".join(re.findall(r"```cmake\n(.*?)```", pages, re.DOTALL))
    assert shown
    assert set(shown.splitlines()) - {""} <= ours
