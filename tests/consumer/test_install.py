import shutil
import subprocess

from benchmarks.library import BUILD_DIR, ROOT


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_readme_program_trains_against_a_moved_install(tmp_path):
    source = ROOT / "tests" / "consumer"
    assert (source / "main.cpp").read_text() in (ROOT / "README.md").read_text()
    run("cmake", "--install", BUILD_DIR, "--prefix", tmp_path / "first")
    prefix = shutil.move(tmp_path / "first", tmp_path / "moved here")
    assert "Settings" in run(prefix / "bin" / "hearth", "info")
    run("cmake", "-S", source, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    losses = [float(line) for line in run(tmp_path / "build" / "app").split()]
    assert len(losses) == 100
    assert losses[-1] < 0.8 * losses[0]
