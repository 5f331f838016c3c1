"""Checks that what was built for macOS would load: its processor, its libraries and its OpenMP."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Any other absolute path is a file of the machine that made some library.
LOADABLE = ("@rpath/", "/usr/lib/", "/System/")
OPENMP_ENTRY = "___kmpc_fork_call"


def faults_of(llvm: Path, file: Path, openmp: set[str]) -> Iterator[str]:
    def read(tool: str, *options: str) -> str:
        return subprocess.check_output([llvm / f"llvm-{tool}", *options, file], text=True)

    if "ARM64" not in read("otool", "-hv"):
        yield "is not for arm64"
    for library in re.findall(r"^\t(\S+)", read("otool", "-L"), re.MULTILINE):
        if "libomp" in library or not library.startswith(LOADABLE):
            yield f"loads {library}"
    # The linker checks none of the symbols that are looked up at run time, in no named library.
    symbols = read("nm", "-m", "-u")
    late = set(re.findall(r"external (\S+)(?: \(dynamically looked up\))?$", symbols, re.MULTILINE))
    if missing := late - openmp:
        yield f"needs {', '.join(sorted(missing))}, which nothing defines"
    if file.name.startswith("libhearth_ops.") and OPENMP_ENTRY not in late:
        yield "starts no OpenMP threads"


def main(llvm: Path, torch: Path, build: Path) -> None:
    listing = [f"{llvm}/llvm-nm", "--extern-only", "--defined-only", "--just-symbol-name"]
    openmp = subprocess.check_output([*listing, torch / "lib" / "libomp.dylib"], text=True).split()
    files = [
        build / "lib" / "libhearth_ops.dylib",
        *build.glob("lib/*.dylib"),
        *build.glob("bin/*"),
    ]
    files = sorted({file.resolve() for file in files})
    faults = [f"{file} {fault}" for file in files for fault in faults_of(llvm, file, set(openmp))]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(files)} libraries and programs link for arm64, with the wheel's OpenMP alone")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
