#!/usr/bin/env bash
# What is too slow for CI. It takes the names of stages to run. Commit first: the stages that clone
# the repository check the last commit, and the others check the working tree.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=tools/environment.sh
source "$root/tools/environment.sh"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Every public header compiles alone.
headers() {
  "$root/dev" build
  "$root/dev" exec cmake --build "$root/build/cpu" --parallel "$(build_jobs)" --target hearth_header_check
}

# A copy of examples/ builds against an install. CI compiles only one of its trainers.
examples() {
  "$root/dev" build
  (cd "$root" && HEARTH_TEST_ALL_EXAMPLES=1 ./dev exec python -m pytest tests/consumer -k examples)
}

# The trainers build for CUDA and HIP too. CI builds only the libraries and the hearth command,
# and not for every target.
gpu() {
  local backend
  for backend in cuda hip; do
    "$root/dev" build $backend
    "$root/dev" build $backend --check --all-targets
  done
}

# The tests of the CPU kernels pass at the vector width of AVX-512, on any processor that has AVX2.
avx512() {
  "$root/dev" build
  "$root/dev" exec cmake -S "$root" -B "$work/avx512" -G Ninja -DHEARTH_OPS_ONLY=ON -DHEARTH_GPU=NONE \
    "-DCMAKE_CXX_FLAGS=-DHEARTH_AVX512_ON_AVX2 -Wno-psabi"
  "$root/dev" exec cmake --build "$work/avx512" --parallel "$(build_jobs)" --target hearth_ops
  # The tests without a parameter use the instruction set that LibTorch chooses.
  (cd "$root" && ./dev exec env "LD_PRELOAD=$work/avx512/lib/libhearth_ops.so" ATEN_CPU_CAPABILITY=avx2 \
    build/cpu/bin/hearth_tests "--gtest_filter=*/avx512_on_avx2:Products.*:*OnTheCpu.*:*Conv.*:CausalLM.*") |
    tee "$work/avx512.log"
  grep -q "OK .*/avx512_on_avx2" "$work/avx512.log" || fail "no test ran at the width of AVX-512"
}

fuzz() { "$root/dev" fuzz; }

# A project outside the checkout builds Hearth from git, and trains with it.
fetch() {
  cp -r "$root/tests/consumer" "$work/project"
  "$root/dev" exec cmake -S "$work/project" -B "$work/project/build" -G Ninja \
    "-DHEARTH_GIT_URL=file://$root" "-DHEARTH_GIT_TAG=$(git -C "$root" rev-parse HEAD)"
  "$root/dev" exec cmake --build "$work/project/build" --parallel "$(build_jobs)" --target app
  # mawk takes -nan for less than any number.
  "$work/project/build/app" |
    awk 'NR == 1 { first = $1 } END { exit !(NR == 100 && $1 ~ /^[0-9]/ && $1 < 0.8 * first) }'
}

# The Python package installs from a git URL, an sdist and a wheel, and works outside the checkout.
python_package() { "$root/dev" exec "$root/tools/check_python_package.sh" "$work/python"; }

# wheel [VERSION]: the route without conda, on PyTorch's own wheel, from a fresh clone with no data
# beside it.
wheel() {
  local clone="$work/fresh clone${1:+ $1}"
  git clone --quiet "$root" "$clone"
  HEARTH_CONDA=none HEARTH_TORCH_VERSION=${1:-} "$clone/dev" demo
  HEARTH_CONDA=none HEARTH_TORCH_VERSION=${1:-} "$clone/dev" test
}

stages="headers examples gpu avx512 fuzz fetch python wheel wheel-2.11 arm macos rocm"
# shellcheck disable=SC2086 # They are words.
(($#)) || set -- $stages
for stage; do
  [[ " $stages " == *" $stage "* ]] || fail "unknown stage '$stage'; expected one of: $stages"
done
for stage; do
  case $stage in
    headers) headers ;;
    examples) examples ;;
    gpu) gpu ;;
    avx512) avx512 ;;
    fuzz) fuzz ;;
    fetch) fetch ;;
    python) python_package ;;
    wheel) wheel ;;
    wheel-2.11) wheel 2.11.0 ;;
    arm | macos | rocm) "$root/tools/cross/$stage.sh" ;;
  esac
done
