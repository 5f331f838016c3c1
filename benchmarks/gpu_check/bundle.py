"""Packs the C++ libraries that the runtime needs, for a machine without a network.

They are this machine's Debian or Ubuntu packages, which also work on later releases of either.
Nothing is installed, here or there.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MAX_BYTES = 40_000_000

# Each library's package, and the names to take from among all that it depends on. Each gets a
# prefix of its own, so that fmt, which comes with spdlog, does not come before LibTorch's own
# on an include path.
LIBRARIES = {
    "hwloc": ("libhwloc-dev", r"libhwloc(-dev|\d+)|libudev1"),
    "spdlog": ("libspdlog-dev", r"lib(spdlog|fmt)(-dev|[\d.]+)"),
    "json": ("nlohmann-json3-dev", r"nlohmann-json3-dev"),
    "cli11": ("libcli11-dev", r"libcli11-dev"),
    "zlib": ("zlib1g-dev", r"zlib1g(-dev)?"),
    "zstd": ("libzstd-dev", r"libzstd(-dev|1)"),
    "fast_float": ("libfast-float-dev", r"libfast-float-dev"),
    "icu": ("libicu-dev", r"libicu(-dev|\d+)"),
    "googletest": ("libgmock-dev", r"libg(mock|test)-dev"),
    "boost": ("libboost-context-dev", r"libboost(-context)?[\d.]+(-dev)?"),
}
# These load others of the bundle, which a program's own search path does not reach.
LOADED_BY_PATH = ("hwloc", "spdlog", "icu")
DATA_SETS = ("cora", "tinyshakespeare")


def output_of(*command: object, cwd: Path | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"gpu-check: {' '.join(words[:2])} failed: {done.stderr.strip()}")
    return done.stdout


def fetch(package: str, wanted: str, prefix: Path) -> None:
    listed = output_of("apt-cache", "depends", "--recurse", "--important", package).splitlines()
    if package not in listed:
        sys.exit(f"gpu-check: apt does not know {package}; run apt-get update")
    with tempfile.TemporaryDirectory() as downloads:
        names = [name for name in listed if re.fullmatch(wanted, name)]
        output_of("apt-get", "download", *names, cwd=Path(downloads))
        for archive in Path(downloads).glob("*.deb"):
            output_of("dpkg", "-x", archive, prefix)
    # An absolute link, such as libz.so, would point at the other machine's own files.
    for link in [path for path in prefix.rglob("*") if path.is_symlink()]:
        if (target := link.readlink()).is_absolute():
            link.unlink()
            link.symlink_to(os.path.relpath(prefix / target.relative_to("/"), link.parent))
    # A compiler looks in the folder of its architecture's headers only under the real /usr.
    headers = prefix / "usr" / "include"
    for of_architecture in headers.glob("*-linux-gnu"):
        shutil.copytree(of_architecture, headers, dirs_exist_ok=True)


def pack(file: Path, data: Path) -> None:
    """Takes along the trainers' data sets, where the folder `data` has them."""
    if not shutil.which("apt-get"):
        sys.exit("gpu-check: a bundle is made from Debian's or Ubuntu's packages, with apt-get")
    with tempfile.TemporaryDirectory() as folder:
        for name, (package, wanted) in LIBRARIES.items():
            fetch(package, wanted, Path(folder) / name)
        for archive in (Path(folder) / "icu").rglob("*.a"):  # As large again as the shared ones.
            archive.unlink()
        for name in DATA_SETS:
            if (data / name).is_dir():
                shutil.copytree(data / name, Path(folder) / "data" / name)
        file.parent.mkdir(parents=True, exist_ok=True)
        output_of("tar", "-czf", file.resolve(), "-C", folder, ".")
    size = file.stat().st_size
    if size > MAX_BYTES:
        sys.exit(f"gpu-check: {file} has {size} bytes; expected at most {MAX_BYTES}")
    print(f"Wrote {file}, {size / 1e6:.1f} MB. Use it with ./dev gpu-check --bundle FILE")


def unpack(file: Path, folder: Path) -> list[str]:
    """Lets this process's children load the libraries, and returns what makes CMake find them."""
    if not file.is_file():
        sys.exit(f"gpu-check: {file}: no such file")
    # The files keep their times, so unpacking them again causes no new build.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    output_of("tar", "-xzf", file.resolve(), "--no-same-owner", "-C", folder)
    if missing := [name for name in LIBRARIES if not (folder / name / "usr").is_dir()]:
        sys.exit(f"gpu-check: {file} lacks {', '.join(missing)}; make it with --make-bundle")
    found = {str(so.parent) for name in LOADED_BY_PATH for so in (folder / name).rglob("*.so.*")}
    search = [*sorted(found), os.environ.get("LD_LIBRARY_PATH", "")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search))
    prefixes = ";".join(str(folder / name / "usr") for name in LIBRARIES)
    # An earlier run may have found a GoogleTest that lacks GoogleMock.
    return [f"-DCMAKE_PREFIX_PATH={prefixes}", "-UGTest_DIR"]
