"""Runs the formatters and linters. What clang-tidy passed is cached by content."""

import argparse
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.compile_flags import CLANG, ROOT, Unit, compile_units, standard_library

CACHE = Path(os.environ["HEARTH_CACHE_DIR"]) / "lint"
PRECOMPILING = threading.Lock()


def files(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.check_output(command, text=True).splitlines()
    return [name for name in names if Path(name).exists()]


def fingerprint(source: str, command: list[str], salt: str) -> str:
    """Covers the flags, the file and the project's headers; `salt` stands for the system's."""
    rule = subprocess.check_output([*command, "-MM", "-x", "c++", source], text=True)
    digest = hashlib.sha256((salt + " ".join(command).replace(str(ROOT), "")).encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        digest.update(Path(name).read_bytes())
    return digest.hexdigest()


@functools.cache
def precompile(header: str, flags: tuple[str, ...], folder: Path) -> str:
    """Halves clang-tidy's time on a test, most of which goes to parsing LibTorch."""
    output = str(folder / f"{hash((header, flags))}.pch")
    options = ["-w", "-fpch-instantiate-templates", "-x", "c++-header"]
    subprocess.check_call([CLANG, *flags, *options, header, "-o", output])
    return output


def tidy(unit: Unit, salt: str, scratch: Path) -> bool:
    passed = CACHE / fingerprint(unit.file, list(unit.command), salt)
    if passed.exists():
        return True
    flags = (*unit.command[1:], *standard_library(unit.command[0]))
    if unit.precompiled and shutil.which(CLANG):
        with PRECOMPILING:
            flags += ("-include-pch", precompile(unit.precompiled, flags, scratch))
    strict = ["--warnings-as-errors=*"] if os.environ.get("CI") == "true" else []
    done = subprocess.run(
        ["clang-tidy", "--quiet", *strict, unit.file, "--", "-x", "c++", *flags],
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stdout + (done.stderr if done.returncode else ""), end="", flush=True)
    if done.returncode == 0 and not done.stdout:
        passed.touch()
    return done.returncode == 0


def tidy_all() -> bool:
    CACHE.mkdir(parents=True, exist_ok=True)
    units = compile_units()
    sources = files("*.cpp", "*.cu")
    if missing := set(sources) - set(units):
        print("clang-tidy: no target builds", *sorted(missing))
        return False
    salt = subprocess.check_output(["clang-tidy", "--version"], text=True).split("Host")[0]
    salt += "".join(Path(name).read_text() for name in (".clang-tidy", "environments/cpu.yml"))
    jobs = int(os.environ["HEARTH_JOBS"])
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(jobs) as pool:
        needed = dict.fromkeys(units[source] for source in sources)
        results = list(pool.map(lambda unit: tidy(unit, salt, Path(scratch)), needed))
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev lint", description=__doc__)
    parser.add_argument("--fix", action="store_true", help="reformat, and skip the slow checks")
    fix = parser.parse_args().fix
    os.chdir(ROOT)
    cpp = files("*.cpp", "*.hpp", "*.cu", "*.cuh")
    commands = [
        ["clang-format", *(["-i"] if fix else ["--dry-run", "--Werror"]), *cpp],
        ["ruff", "format", "--quiet", "--no-cache", *([] if fix else ["--diff"]), *files("*.py")],
        ["ruff", "check", "--quiet", "--no-cache", *(["--fix"] if fix else [])],
        ["shellcheck", "--external-sources", "dev", ".ci/run", *files("*.sh")],
        *([] if fix else [["mypy", "--cache-dir", str(CACHE / "mypy")]]),
    ]
    failed = [command[0] for command in commands if subprocess.call(command)]
    if not fix and not tidy_all():
        failed.append("clang-tidy")
    if failed:
        sys.exit(f"lint: {', '.join(failed)} failed")


if __name__ == "__main__":
    main()
