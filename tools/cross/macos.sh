#!/usr/bin/env bash
# ./dev release-check macos: compiles and links for Apple silicon against PyTorch's wheel, and reads
# the results. Nothing here can run them. Zig brings Clang, libc++ and macOS's C headers.
set -euo pipefail
# shellcheck source=tools/cross/common.sh
source "$(dirname "$0")/common.sh"

torch_version=${1:-$(sed -n 's/^torch==//p' "$root/environments/requirements.txt")}
oldest_torch_version=2.10.0
zig_version=0.14.1 # It has Clang 19 and libc++ 19.
macos_version=14.0

make_toolchain() {
  CONDA_SUBDIR=osx-arm64 CONDA_OVERRIDE_OSX=$macos_version make_conda "$1" "$2"
  python -m pip install --quiet --root-user-action ignore --target "$1/zig" "ziglang==$zig_version"
  local tool
  for tool in "cc -target aarch64-macos.$macos_version" "c++ -target aarch64-macos.$macos_version" ar ranlib; do
    printf '#!/bin/sh\nexec "%s" %s "$@"\n' "$1/zig/ziglang/zig" "$tool" >"$1/zig/${tool%% *}"
    chmod +x "$1/zig/${tool%% *}"
  done
  cp -r "$host"/include/{CLI,fast_float,nlohmann} "$1/include" # These are headers alone.

  use_private_apt "$1/apt" trixie
  (cd "$1/apt" && private_apt source --download-only hwloc && tar -xf hwloc_*.orig.tar.*[^c] && cd hwloc-*/ &&
    ./configure --quiet --host aarch64-apple-darwin "--prefix=$1" --enable-static --disable-shared --disable-io \
      --disable-libxml2 --disable-cairo --disable-dependency-tracking \
      "CC=$1/zig/cc" "AR=$1/zig/ar" "RANLIB=$1/zig/ranlib" CFLAGS=-O1 &&
    make --silent --jobs "$(build_jobs)" --directory hwloc install && make --silent --directory include install)
  rm -r "$1/apt"
}

export ZIG_GLOBAL_CACHE_DIR=$cache/zig ZIG_LOCAL_CACHE_DIR=$cache/zig
python -m tools.cross.requirements aarch64-apple-darwin
install_debian_packages make
ensure hip "$root/environments/hip.yml" make_hip
llvm=$prefix/bin
ensure macos "$root/environments/macos.yml" make_toolchain
use_wheel macosx_14_0_arm64 "$torch_version"

build=$root/build/macos-$torch_version
# The tests are only compiled, so this machine's GoogleTest and Boost will do.
test_libraries=()
for config in "$host"/lib/cmake/{GTest,Boost-*,boost_*}; do
  name=${config##*/}
  test_libraries+=("-D${name%-*}_DIR=$config")
done
targets=(hearth_cli examples/all hearth_op_tests hearth_other_tests)
cross_build "$build" -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 "-DCMAKE_PREFIX_PATH=$prefix" \
  "-DCMAKE_CXX_COMPILER=$prefix/zig/c++" "-DCMAKE_INSTALL_NAME_TOOL=$llvm/llvm-install-name-tool" \
  -DHEARTH_BUILD_TESTS=ON "${test_libraries[@]}" "-DCLI11_DIR=$host/share/cmake/CLI11" "-Dnlohmann_json_DIR=$host/share/cmake/nlohmann_json"

python -m tools.cross.mach_o "$llvm" "$wheel/torch" "$build"
"$root/dev" build
cd "$root"
for version in "$oldest_torch_version" "$torch_version"; do
  use_wheel macosx_14_0_arm64 "$version"
  HEARTH_MPS_WHEEL=$wheel python -m pytest tests/platforms/test_mps.py
done
