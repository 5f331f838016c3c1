# shellcheck shell=bash
# Makes, reuses and activates the environments of ./dev, which sets $root.
#
#   HEARTH_CACHE_DIR       where environments and caches live (default: ~/.cache/hearth)
#   HEARTH_CONDA           micromamba, mamba or conda; "none" takes the route without them
#   HEARTH_TORCH_VERSION   takes that route, with this version of PyTorch's wheel
#   HEARTH_JOBS            parallel jobs (default: one per processor and 2 GiB of memory)
#
# This file, demo.sh and ./dev must run under bash 3.2, which is macOS's.

cache=${HEARTH_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/hearth}

fail() {
  echo "dev: $*" >&2
  exit 2
}

# Most compilers need less than 2 GiB. The GiB that is kept back covers the two that need 2.5.
build_jobs() {
  local jobs kib
  jobs=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
  if [[ $(uname -s) == Darwin ]]; then
    kib=$(($(sysctl -n hw.memsize) / 1024))
  else
    kib=$(awk '/MemTotal/ { print $2 }' /proc/meminfo)
  fi
  local gib=$((kib >> 20))
  local fitting=$((gib < 3 ? 1 : (gib - 1) / 2))
  echo "${HEARTH_JOBS:-$((jobs < fitting ? jobs : fitting))}"
}

# Prints nothing where there is no such tool. The pinned environments are for x86-64 Linux.
conda_tool() {
  [[ ${HEARTH_CONDA:-} == none || -n ${HEARTH_TORCH_VERSION:-} || $(uname -sm) != "Linux x86_64" ]] && return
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
    CONDA_OVERRIDE_CUDA=13.0 "$tool" create --yes --quiet --prefix "$1" --file "$2" ||
      fail "micromamba could not make $1. To see why, run: micromamba create --dry-run --name probe --file '$2'"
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

# install_debian_packages PACKAGE...: installs those that are missing, or says how to.
install_debian_packages() {
  dpkg -s "$@" &>/dev/null && return
  [[ $EUID == 0 ]] || fail "first run: sudo apt-get install $*"
  apt-get update -qq
  apt-get install -qq --yes --no-install-recommends "$@"
}

install_system_packages() {
  local debian=(g++ ccache iproute2 zstd python3-venv libhwloc-dev libfmt-dev libspdlog-dev nlohmann-json3-dev libcli11-dev
    libzstd-dev zlib1g-dev libicu-dev libfast-float-dev libgtest-dev libgmock-dev libboost-context-dev shellcheck)
  if [[ $(uname -s) == Darwin ]]; then
    local formulae=(python ccache hwloc fmt spdlog nlohmann-json cli11 zstd icu4c fast_float googletest boost)
    type -P brew >/dev/null || fail "install Homebrew, and then run: brew install ${formulae[*]}"
    brew list --versions "${formulae[@]}" &>/dev/null || fail "first run: brew install ${formulae[*]}"
  elif type -P apt-get >/dev/null; then
    install_debian_packages "${debian[@]}"
  else
    echo "dev: this route needs your system's equivalents of: ${debian[*]}"
  fi
}

make_venv() {
  install_system_packages
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$(type -P python3) is older than Python 3.10; put a later python3 before it on the PATH"
  python3 -m venv "$1"
  sed "${HEARTH_TORCH_VERSION:+s/^torch==.*/torch==$HEARTH_TORCH_VERSION/}" "$2" >"$1/requirements.txt"
  "$1/bin/pip" install --quiet --requirement "$1/requirements.txt"
}

use_environment() {
  if [[ -n $(conda_tool) ]]; then
    ensure "$1" "${root:?}/environments/$1.yml" make_conda
    activate_conda
  else
    [[ $1 == cpu ]] || fail "this needs micromamba, mamba or conda; docs/building.md has plain CMake"
    ensure "venv${HEARTH_TORCH_VERSION:+-$HEARTH_TORCH_VERSION}" "$root/environments/requirements.txt" make_venv
    export VIRTUAL_ENV=$prefix PATH=$prefix/bin:$PATH
    if [[ $(uname -s) == Darwin ]]; then # Homebrew keeps ICU out of its main prefix.
      CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH:+$CMAKE_PREFIX_PATH:}$(brew --prefix icu4c):$(brew --prefix)
      export CMAKE_PREFIX_PATH
    fi
  fi
  export HEARTH_CACHE_DIR=$cache
  if type -P ccache >/dev/null; then
    export CMAKE_{CXX,CUDA,HIP}_COMPILER_LAUNCHER=ccache
    export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
    export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  fi
}

# use_private_apt FOLDER SUITE [OPTION...]: lets `private_apt` fetch from that release of Debian,
# through this machine's own mirror and with all its state in FOLDER. The system is left as it is.
use_private_apt() {
  local folder=$1 suite=$2 mirror
  shift 2
  type -P apt-get >/dev/null || fail "this takes packages from Debian, and needs apt-get"
  mirror=$(apt-get update --print-uris | sed -n "s|^'\(.*/debian\)/dists/.*|\1|p" | sed -n 1p)
  [[ -n $mirror ]] || fail "this takes packages from Debian, and this machine has no Debian apt source"
  mkdir -p "$folder"/{sources,lists/partial,cache/archives/partial}
  printf "%s [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main\n" deb deb-src >"$folder/sources.list"
  apt_options=(-qq -o "Dir::Etc::SourceList=$folder/sources.list" -o "Dir::Etc::SourceParts=$folder/sources"
    -o "Dir::State::Lists=$folder/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$folder/cache"
    -o Debug::NoLocking=true -o APT::Sandbox::User=root "$@")
  private_apt update
}

private_apt() { apt-get "${apt_options[@]}" "$@"; }

# conda-forge has AMD's compiler and runtime but not the HIP headers, so those come from Debian 13.
make_hip() {
  make_conda "$1" "$2"
  use_private_apt "$1/apt" trixie
  (cd "$1/apt" && private_apt download libamdhip64-dev)
  dpkg -x "$1"/apt/libamdhip64-dev*.deb "$1/hip-headers"
  rm -r "$1/apt"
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
