#!/usr/bin/env bash
# ./dev gpu-cost: runs tools/gpu_cost with the compilers of the CUDA and HIP environments.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=tools/environment.sh
source "$root/tools/environment.sh"
export PYTHONPATH=$root

case " $* " in
  *" -h "* | *" --help "*) exec python3 -m tools.gpu_cost --help ;;
esac

use_hip_environment
for argument in "${cmake_arguments[@]}"; do
  case $argument in
    -DCMAKE_HIP_COMPILER=*) export HEARTH_HIP_COMPILER=${argument#*=} ;;
    -DCMAKE_HIP_FLAGS=*) export HEARTH_HIP_FLAGS=${argument#*=} ;;
  esac
done
ensure cuda "$root/environments/cuda.yml" make_conda
HEARTH_CUDA_ROOT=$prefix HEARTH_JOBS=$(build_jobs) exec python -m tools.gpu_cost "$@"
