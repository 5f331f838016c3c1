"""Builds the parsers with libFuzzer, ASan and UBSan, and runs each from tests/fuzz/cases."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.compile_flags import BUILD, CLANG, ROOT, compile_units, standard_library

OUT = ROOT / "build" / "fuzz"
CASES = ROOT / "tests" / "fuzz" / "cases"
SOURCES = [
    "tests/fuzz/fuzzer.cpp",
    "src/bench/performance_tracker.cpp",
    "src/models/files.cpp",
    "src/models/lm/config.cpp",
    "src/train/checkpoint_file.cpp",
    "src/train/inert_pickle.cpp",
    "src/train/safetensors.cpp",
    "src/train/shard_index.cpp",
    "src/train/sparse_storage.cpp",
    "src/train/stored_tensor.cpp",
    "src/train/torch_save_file.cpp",
    *(
        str(path.relative_to(ROOT))
        for folder in ("src/data", "src/models/tokenizer")
        for path in sorted(ROOT.glob(f"{folder}/*.cpp"))
    ),
]
LIBRARIES = ["hearth_models", "hearth", "torch_cpu", "c10", "zstd", "z", "icui18n", "icuuc"]
SANITIZE = [
    "-fsanitize=fuzzer,address,undefined",
    "-fno-sanitize=vptr",
    "-fno-sanitize-recover=all",
]


def build(pool: ThreadPoolExecutor) -> Path:
    commands = {source: unit.command for source, unit in compile_units().items()}
    gcc = commands[SOURCES[0]][0]
    common = [CLANG, "--driver-mode=g++", *SANITIZE, *standard_library(gcc)]
    OUT.mkdir(parents=True, exist_ok=True)

    def compile_one(source: str) -> Path:
        target = OUT / f"{Path(source).stem}.o"
        flags = [*commands[source][1:], "-w", "-O1", "-gline-tables-only", "-D_GLIBCXX_ASSERTIONS"]
        subprocess.run(["ccache", *common, *flags, "-c", source, "-o", target], check=True)
        return target

    objects = list(pool.map(compile_one, SOURCES))
    folders = [BUILD / "lib", Path(os.environ["CONDA_PREFIX"]) / "lib"]
    link = [word for folder in folders for word in (f"-L{folder}", f"-Wl,-rpath,{folder}")]
    link += [f"-l{name}" for name in LIBRARIES] + ["-Wl,--allow-shlib-undefined"]
    link += [f"--ld-path={os.environ['LD']}"] if Path(os.environ["LD"]).is_absolute() else []
    subprocess.run([*common, *objects, *link, "-o", OUT / "fuzzer"], check=True)
    return OUT / "fuzzer"


def fuzz(fuzzer: Path, seeds: Path, seconds: int) -> bool:
    corpus = OUT / "corpus" / seeds.name
    shutil.copytree(seeds, corpus, dirs_exist_ok=True)
    # No input may take 10 s or ask for 512 MiB at once. LibTorch's globals look like leaks.
    limits = [
        f"-max_total_time={seconds}",
        "-timeout=10",
        "-malloc_limit_mb=512",
        "-detect_leaks=0",
    ]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        env = {
            "HEARTH_FUZZ_PARSER": seeds.name.partition("-")[0],
            "HEARTH_FUZZ_FILE": f"{folder}/in",
        }
        env |= {"ASAN_OPTIONS": "detect_leaks=0", "OMP_NUM_THREADS": "1"}
        env |= {"HEARTH_LOG_LEVEL": "error"}
        command = [str(fuzzer), str(corpus), *limits, f"-artifact_prefix={OUT}/{seeds.name}-"]
        done = subprocess.run(command, env=os.environ | env, stderr=subprocess.PIPE, check=False)
    lines = done.stderr.decode(errors="replace").splitlines()
    findings = [line for line in lines if not line.startswith(("#", "INFO", "\tNEW_FUNC"))]
    print(f"{seeds.name}: ", "\n".join(findings if done.returncode else lines[-1:]), flush=True)
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("folders", nargs="*", help="of tests/fuzz/cases; by default all")
    parser.add_argument("--seconds", type=int, default=120, help="for each")
    args = parser.parse_args()
    os.chdir(ROOT)
    folders = [CASES / name for name in args.folders] or sorted(CASES.iterdir())
    with ThreadPoolExecutor(int(os.environ["HEARTH_JOBS"])) as pool:
        fuzzer = build(pool)
        passed = list(pool.map(lambda seeds: fuzz(fuzzer, seeds, args.seconds), folders))
    if not all(passed):
        sys.exit(f"fuzz: the inputs that failed are in {OUT}")


if __name__ == "__main__":
    main()
