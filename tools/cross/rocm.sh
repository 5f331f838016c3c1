#!/usr/bin/env bash
# ./dev release-check rocm: configures Hearth against a mock of a ROCm LibTorch, and compiles the
# files that include its headers. Its arguments are versions of PyTorch.
set -euo pipefail
# shellcheck source=tools/cross/common.sh
source "$(dirname "$0")/common.sh"

make_headers() {
  local archive
  use_private_apt "$1/apt" trixie
  (cd "$1/apt" && grep -v '^#' "$2" | xargs apt-get "${apt_options[@]}" download)
  for archive in "$1"/apt/*.deb; do dpkg -x "$archive" "$1"; done
  rm -r "$1/apt"
}

ensure rocm "$root/environments/rocm.txt" make_headers
headers=$prefix/usr/include
ensure cuda "$root/environments/cuda.yml" make_conda
nccl_header=$prefix/include/nccl.h
use_hip_environment
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

(($#)) || set -- 2.10.0 2.11.0 2.14.1 # The names in those headers change with 2.11.
for version; do
  use_wheel macosx_14_0_arm64 "$version" # The smallest, with the same headers as any other.
  mock=$work/$version
  python -m tools.cross.hipify "$wheel" "$headers" "$nccl_header" "$mock"
  ROCM_PATH=$mock/rocm HIP_CLANG_PATH=$cache/envs/hip/bin cmake -S "$root" -B "$mock/build" -G Ninja \
    "-DTorch_DIR=$mock/torch/share/cmake/Torch" "${cmake_arguments[@]}" | grep "Hearth: LibTorch .* HIP kernels"
  grep -q HEARTH_WITH_NCCL "$mock/build/build.ninja" || fail "RCCL's header was not found"
  cmake --build "$mock/build" --parallel "$(build_jobs)" \
    --target src/CMakeFiles/hearth.dir/{runtime/torch_gpu,distributed/backends}.cpp.o
done
