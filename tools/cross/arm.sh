#!/usr/bin/env bash
# ./dev release-check arm: builds for Arm Linux against PyTorch's wheel, and tests that under qemu.
set -euo pipefail
# shellcheck source=tools/cross/common.sh
source "$(dirname "$0")/common.sh"

torch_version=2.10.0 # The last whose wheel for Arm loads without NVIDIA's libraries.
processor=neoverse-n1
# The suites of the kernels take the route "baseline", which is NEON here.
kernel_tests='*/baseline'
runtime_tests='^(Autocast|Checkpoint|FusedAdam|GradScaler|HardwareManager|Probe|Settings|Topology|TrainStep|TrainingState)\.'
# In this test's recurrent layers, that wheel runs an SVE instruction on any processor.
needs_sve=Checkpoint.CutsRecurrentLayersInTime

make_sysroot() {
  local archive link
  use_private_apt "$1/apt" bookworm -o APT::Architecture=arm64 -o APT::Architectures=arm64
  grep -v '^#' "$2" | xargs apt-get "${apt_options[@]}" install --yes --download-only --no-install-recommends
  for archive in "$1"/apt/cache/archives/*.deb; do dpkg -x "$archive" "$1"; done
  rm -r "$1/apt"
  # An absolute link would point at this machine's own files.
  find "$1" -type l -lname '/*' | while read -r link; do ln -sfnr "$1$(readlink "$link")" "$link"; done
}

# ./dev demo on Arm takes the route without conda, where a package with no wheel would stop it.
python -m tools.cross.requirements aarch64-manylinux_2_36

install_debian_packages g++-aarch64-linux-gnu qemu-user
ensure arm "$root/environments/arm.txt" make_sysroot
sysroot=$prefix
use_wheel manylinux_2_28_aarch64 $torch_version
qemu=(/usr/bin/qemu-aarch64 -cpu "$processor" -L "$sysroot")

build=$root/build/arm
targets=(hearth_cli hearth_tests train_gat)
cross_build "$build" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DHEARTH_BUILD_TESTS=ON \
  -DCMAKE_CXX_COMPILER=/usr/bin/aarch64-linux-gnu-g++ "-DCMAKE_SYSROOT=$sysroot" \
  "-DCMAKE_CROSSCOMPILING_EMULATOR=$(IFS=';' && echo "${qemu[*]}")"

python -m tools.cross.neon "$build/kernels/CMakeFiles/hearth_kernels_baseline.dir"
cd "$root"
"${qemu[@]}" "$build/bin/hearth" info | grep aarch64
"${qemu[@]}" "$build/bin/hearth_tests" --gtest_brief=1 "--gtest_filter=$kernel_tests" | tee "$build/kernel-tests.txt"
grep -qE 'PASSED  \] [1-9]' "$build/kernel-tests.txt"
ctest --test-dir "$build" --parallel "$(build_jobs)" --output-on-failure --no-tests=error --tests-regex "$runtime_tests" \
  --exclude-regex $needs_sve
qemu-aarch64 -cpu max -L "$sysroot" "$build/bin/hearth_tests" --gtest_filter=$needs_sve | grep -F 'PASSED  ] 1 test'
"${qemu[@]}" "$build/bin/train_gat" --report --epochs 10
