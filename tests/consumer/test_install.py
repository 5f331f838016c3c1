import re
import shutil
import subprocess

import pytest

from benchmarks.library import BUILD_DIR, ROOT

SOURCE = ROOT / "tests" / "consumer"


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


def test_the_manual_shows_this_project():
    pages = "".join(p.read_text() for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert (SOURCE / "main.cpp").read_text() in pages
    ours = {line.strip() for line in (SOURCE / "CMakeLists.txt").read_text().splitlines()}
    shown = "".join(re.findall(r"```cmake\n(.*?)```", pages, re.DOTALL))
    assert shown
    assert set(shown.splitlines()) - {""} <= ours
