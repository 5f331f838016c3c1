# shellcheck shell=bash
# Makes, reuses and activates the environments of ./dev, which sets $root.
#
#   HEARTH_CACHE_DIR   where environments and caches live (default: ~/.cache/hearth)
#   HEARTH_CONDA       micromamba, mamba or conda; "none" takes the route without them
#   HEARTH_JOBS        parallel jobs (default: one per processor and 2 GiB of memory)

cache=${HEARTH_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/hearth}

fail() {
  echo "dev: $*" >&2
  exit 2
}

build_jobs() {
  local jobs memory
  jobs=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
  memory=$(awk '/MemTotal/ { print int($2 / 2097152) + 1 }' /proc/meminfo 2>/dev/null || echo "$jobs")
  echo "${HEARTH_JOBS:-$((jobs < memory ? jobs : memory))}"
}

# Prints nothing where there is no such tool. The pinned environments are for x86-64 Linux.
conda_tool() {
  [[ ${HEARTH_CONDA:-} == none || $(uname -sm) != "Linux x86_64" ]] && return
  local tool
  for tool in ${HEARTH_CONDA:-micromamba mamba conda}; do
    type -P "$tool" && return
  done
  true
}

# ensure NAME FILE MAKER: runs `MAKER PREFIX FILE`, unless the prefix was made from this very file.
ensure() {
  prefix=$cache/envs/$1
  environment_id="$prefix $(cksum <"$2")"
  [[ -f $prefix/.complete && $(<"$prefix/.complete") == "$environment_id" ]] && return
  echo "dev: setting up $prefix; this happens once" >&2
  rm -rf "$prefix"
  mkdir -p "$cache/envs"
  "$3" "$prefix" "$2" >&2
  echo "$environment_id" >"$prefix/.complete"
}

make_conda() {
  local tool
  tool=$(conda_tool)
  # The CUDA packages install without a driver only when told which one to assume.
  if [[ $tool == *micromamba ]]; then
    CONDA_OVERRIDE_CUDA=13.0 "$tool" create --yes --quiet --prefix "$1" --file "$2"
  else
    CONDA_OVERRIDE_CUDA=13.0 CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
      "$tool" env create --quiet --prefix "$1" --file "$2"
  fi
}

activate_conda() {
  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH
  local script
  set +eu # The packages' scripts are not written for strict mode.
  for script in "$prefix"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    source "$script" >/dev/null
  done
  set -eu
}

install_system_packages() {
  local packages=(g++ ccache iproute2 zstd python3-venv libhwloc-dev libfmt-dev libspdlog-dev nlohmann-json3-dev libcli11-dev
    libzstd-dev zlib1g-dev libicu-dev libgtest-dev libgmock-dev libboost-context-dev)
  if ! type -P apt-get >/dev/null; then
    echo "dev: this route needs your system's equivalents of: ${packages[*]}"
  elif ! dpkg -s "${packages[@]}" &>/dev/null; then
    [[ $EUID == 0 ]] || fail "first run: sudo apt-get install ${packages[*]}"
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends "${packages[@]}"
  fi
}

make_venv() {
  install_system_packages
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --requirement "$2"
}

use_environment() {
  if [[ -n $(conda_tool) ]]; then
    ensure "$1" "${root:?}/environments/$1.yml" make_conda
    activate_conda
  else
    [[ $1 == cpu ]] || fail "this needs micromamba, mamba or conda; docs/building.md has plain CMake"
    ensure venv "$root/environments/requirements.txt" make_venv
    export VIRTUAL_ENV=$prefix PATH=$prefix/bin:$PATH
  fi
  export HEARTH_CACHE_DIR=$cache
  if type -P ccache >/dev/null; then
    export CMAKE_{CXX,CUDA,HIP}_COMPILER_LAUNCHER=ccache
    export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
    export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  fi
}

# conda-forge has AMD's compiler and runtime but not the HIP headers, so those come from Debian 13,
# through a private copy of this machine's own apt source. The system is left as it is.
make_hip() {
  make_conda "$1" "$2"
  local apt=$1/apt mirror options
  type -P apt-get >/dev/null || fail "the HIP headers come from Debian; with ROCm installed, use plain CMake"
  mirror=$(apt-get update --print-uris | sed -n "s|^'\(.*/debian\)/dists/.*|\1|p" | sed -n 1p)
  [[ -n $mirror ]] || fail "this machine has no Debian apt source; with ROCm installed, use plain CMake"
  mkdir -p "$apt"/{sources,lists/partial,cache/archives/partial}
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
  options=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o "Dir::Etc::SourceParts=$apt/sources"
    -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt/cache" -o APT::Sandbox::User=root)
  (cd "$apt" && apt-get "${options[@]}" update && apt-get "${options[@]}" download libamdhip64-dev)
  dpkg -x "$apt"/libamdhip64-dev*.deb "$1/hip-headers"
  rm -r "$apt"
}

# There is no ROCm LibTorch to install, so this builds the HIP kernels against the CPU one.
use_hip_environment() {
  [[ -n $(conda_tool) ]] || fail "this needs micromamba, mamba or conda; docs/building.md has plain CMake"
  ensure hip "$root/environments/hip.yml" make_hip
  local hip=$prefix hip_id=$environment_id
  use_environment cpu
  environment_id+=" $hip_id"
  export PATH=$PATH:$hip/bin
  # shellcheck disable=SC2034 # ./dev reads it.
  cmake_arguments=("-DCMAKE_HIP_COMPILER=$hip/bin/clang++" "-DCMAKE_HIP_COMPILER_ROCM_ROOT=$hip"
    -DCMAKE_HIP_PLATFORM=amd "-DHEARTH_HIP_INCLUDE_DIR=$hip/hip-headers/usr/include"
    "-DCMAKE_HIP_FLAGS=--rocm-path='$hip' --rocm-device-lib-path='$hip/lib/amdgcn/bitcode' --hip-version=6.3.42134 -isystem '$hip/hip-headers/usr/include'")
}
