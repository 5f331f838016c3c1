# shellcheck shell=bash
# What the checks of other platforms share. They run on x86-64 Debian, in the CPU environment.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck source=tools/environment.sh
source "$root/tools/environment.sh"
use_environment cpu
host=$prefix
export PYTHONPATH=$root
# The environment's own compiler and its flags are for this machine.
unset CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CMAKE_PREFIX_PATH AR RANLIB NM LD STRIP OBJDUMP OBJCOPY READELF CONDA_PREFIX \
  build_alias host_alias CPP

# use_wheel PLATFORM VERSION: unpacks that wheel of PyTorch once, and sets `wheel` to its folder.
use_wheel() {
  wheel=$cache/wheels/torch-$2-$1
  [[ -d $wheel ]] && return
  rm -rf "$wheel.partial"
  python -m pip install --quiet --root-user-action ignore --no-deps --no-compile --only-binary :all: \
    --python-version 3.12 --platform "$1" --target "$wheel.partial" "torch==$2"
  mv "$wheel.partial" "$wheel"
}

# cross_build FOLDER ARGUMENT...: configures Hearth with those arguments, and builds `targets`.
cross_build() {
  local folder=$1
  shift
  cmake -S "$root" -B "$folder" -G Ninja --log-level WARNING -Wno-unused-cli -DHEARTH_WERROR=ON "-DTorch_DIR=$wheel/torch/share/cmake/Torch" \
    "-DPython3_EXECUTABLE=$host/bin/python" "-DCMAKE_MAKE_PROGRAM=$host/bin/ninja" \
    -DCMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH=OFF "-DCMAKE_IGNORE_PREFIX_PATH=$host" "$@"
  cmake --build "$folder" --parallel "$(build_jobs)" --target "${targets[@]:?}" -- -k 0
}
