"""Runs the formatters and linters. What clang-tidy passed is cached by content."""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "cpu"
CACHE = Path(os.environ["HEARTH_CACHE_DIR"]) / "lint"

# Built by a project of its own, so it takes the flags of another program.
BORROWED_FLAGS = {"tests/consumer/main.cpp": "examples/train_gat.cpp"}


def files(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.check_output(command, text=True).splitlines()
    return [name for name in names if Path(name).exists()]


def compile_commands() -> dict[str, list[str]]:
    """Each source's compiler and flags. Of several builds of one file, the last is the widest."""
    commands = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        if Path(entry["file"]).is_relative_to(BUILD):
            continue
        words = shlex.split(entry["command"])
        flags = words[: words.index("-o")]
        if "-include" in flags:  # GCC's precompiled header
            del flags[flags.index("-include") : flags.index("-include") + 2]
        flags = [flag for flag in flags if not flag.startswith(("-Werror", "-fsanitize"))]
        commands[str(Path(entry["file"]).relative_to(ROOT))] = flags
    return commands | {name: commands[other] for name, other in BORROWED_FLAGS.items()}


def fingerprint(source: str, command: list[str], salt: str) -> str:
    """Covers the flags, the file and the project's headers; `salt` stands for the system's."""
    rule = subprocess.check_output([*command, "-MM", "-x", "c++", source], text=True)
    digest = hashlib.sha256((salt + " ".join(command).replace(str(ROOT), "")).encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        digest.update(Path(name).read_bytes())
    return digest.hexdigest()


def tidy(source: str, command: list[str], salt: str) -> bool:
    passed = CACHE / fingerprint(source, command, salt)
    if passed.exists():
        return True
    strict = ["--warnings-as-errors=*"] if os.environ.get("CI") == "true" else []
    done = subprocess.run(
        [
            "clang-tidy",
            "--quiet",
            *strict,
            source,
            "--",
            "-x",
            "c++",
            *command[1:],
            *standard_library(command[0]),
        ],
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stdout + (done.stderr if done.returncode else ""), end="", flush=True)
    if done.returncode == 0 and not done.stdout:
        passed.touch()
    return done.returncode == 0


def standard_library(compiler: str) -> list[str]:
    """Points clang-tidy at the headers of the compiler that builds the project."""

    def ask(flag: str) -> str:
        return subprocess.check_output([compiler, flag], text=True).strip()

    sysroot = ask("-print-sysroot")
    gcc = Path(ask("-print-libgcc-file-name")).parent
    return [f"--gcc-install-dir={gcc}", f"-idirafter{gcc}/include"] + (
        [f"--sysroot={sysroot}"] if sysroot else []
    )


def tidy_all() -> bool:
    CACHE.mkdir(parents=True, exist_ok=True)
    commands = compile_commands()
    sources = files("*.cpp", "*.cu")
    if missing := set(sources) - set(commands):
        print("clang-tidy: no target builds", *sorted(missing))
        return False
    salt = subprocess.check_output(["clang-tidy", "--version"], text=True).split("Host")[0]
    salt += "".join(Path(name).read_text() for name in (".clang-tidy", "environments/cpu.yml"))
    with ThreadPoolExecutor(int(os.environ["HEARTH_JOBS"])) as pool:
        results = list(pool.map(lambda source: tidy(source, commands[source], salt), sources))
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
