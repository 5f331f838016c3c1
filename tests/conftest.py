import json
import os
import subprocess
import time

import pytest
import torch

from benchmarks.library import BUILD_DIR, hearth

DEVICE = torch.device(os.environ.get("HEARTH_TEST_DEVICE") or "cpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture(params=["gpu" if DEVICE.type == "cuda" else "cpu", "composite"])
def path(request):
    with hearth.force_path(request.param):
        yield request.param


class Programs:
    def run(self, name, *arguments, **options):
        command = [BUILD_DIR / "bin" / name, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, **options)

    def start(self, name, *arguments, **options):
        command = [BUILD_DIR / "bin" / name, *map(str, arguments)]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)

    @staticmethod
    def wait_for_new(file, process):
        """Returns once the running process has written the file anew."""

        def stamp():
            return file.stat().st_mtime_ns if file.exists() else None

        old = stamp()
        while stamp() == old:
            assert process.poll() is None, process.communicate()
            time.sleep(0.002)

    def result(self, name, *arguments, **options):
        done = self.run(name, *arguments, "--json", **options)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def error(self, name, *arguments, **options):
        done = self.run(name, *arguments, **options)
        assert done.returncode in (1, 2)
        assert len(done.stderr.splitlines()) == 1, done.stderr
        return done.stderr


@pytest.fixture
def programs():
    return Programs()
