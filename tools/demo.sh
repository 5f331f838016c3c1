# shellcheck shell=bash
# Chooses what ./dev demo builds: for the card of this machine if it can be used, else for the CPU.
# It builds on environment.sh.
#
#   HEARTH_SYSFS   where the kernel lists the PCI devices (default: /sys)

# What the CUDA 13 of environments/cuda.yml needs.
oldest_nvidia_driver=580
oldest_nvidia_architecture=75

goes_unused() {
  echo "dev: the $1 card goes unused: $2" >&2
  return 1
}

# has_card VENDOR: whether the PCI bus holds a display controller or an accelerator of that vendor.
has_card() {
  local device
  for device in "${HEARTH_SYSFS:-/sys}"/bus/pci/devices/*; do
    [[ -r $device/vendor && $(<"$device/vendor") == "$1" && $(<"$device/class") =~ ^0x(03|12) ]] && return
  done
  return 1
}

# Prints the lines of standard input as a CMake list without repeats.
cmake_list() { sort -u | paste -sd ';' -; }

# It looks where CMake does.
has_nvcc_13() {
  local places=${CUDA_HOME:+$CUDA_HOME/bin:}$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
  [[ $(PATH=$places nvcc --version 2>&1) == *"release 13."* ]]
}

# Sets `architectures`, or fails and says why if there is a card.
find_nvidia_card() {
  local cards driver
  if ! cards=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null) || [[ -z $cards ]]; then
    has_card 0x10de && goes_unused NVIDIA "nvidia-smi does not find it. Install NVIDIA's driver, $oldest_nvidia_driver or later."
    return 1
  fi
  driver=$(awk -F '[, .]+' 'NR == 1 { print $3 }' <<<"$cards")
  architectures=$(awk -F '[, .]+' -v oldest=$oldest_nvidia_architecture \
    '$1 * 10 + $2 >= oldest { print $1 $2 "-real" }' <<<"$cards" | cmake_list)
  if [[ ${CUDA_VISIBLE_DEVICES-all} =~ ^(-1)?$ ]]; then
    goes_unused NVIDIA "CUDA_VISIBLE_DEVICES hides it."
  elif [[ -z $architectures ]]; then
    goes_unused NVIDIA "CUDA 13 needs sm_$oldest_nvidia_architecture or later."
  elif ((driver < oldest_nvidia_driver)); then
    goes_unused NVIDIA "its driver is $driver, and CUDA 13 needs $oldest_nvidia_driver or later."
  elif [[ -z $(conda_tool) ]] && ! has_nvcc_13; then
    goes_unused NVIDIA "there is no compiler for CUDA 13. Install micromamba, or the CUDA 13 toolkit."
  fi
}

# Sets `architectures` and `torch_dir` from the PyTorch of python3, or fails and says why if there is a card.
find_amd_card() {
  has_card 0x1002 || return 1
  local found tool
  if ! found=$(python3 -c 'import torch
assert torch.version.hip
print(torch.utils.cmake_prefix_path + "/Torch")
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index).gcnArchName.split(":")[0])' 2>/dev/null); then
    goes_unused AMD "python3 has no PyTorch for ROCm. Install ROCm with its HIP SDK, and the ROCm build of PyTorch 2.10 or later."
    return 1
  fi
  torch_dir=$(sed -n 1p <<<"$found")
  architectures=$(sed 1d <<<"$found" | cmake_list)
  if [[ -z $architectures ]]; then
    goes_unused AMD "PyTorch does not find it. It needs the amdgpu driver, and access to /dev/kfd through the render group."
    return 1
  fi
  PATH=$PATH:${ROCM_PATH:-/opt/rocm}/bin
  for tool in hipconfig cmake ninja; do
    type -P $tool >/dev/null || goes_unused AMD "$tool is missing. Install ROCm's HIP SDK, CMake and Ninja." || return 1
  done
}

# requested_device ARGS: prints the device that train_gat's arguments, or else HEARTH_DEVICE, name.
requested_device() {
  local device=${HEARTH_DEVICE:-} pattern=' --device[ =]([^ ]*)'
  [[ " $*" =~ $pattern ]] && device=${BASH_REMATCH[1]}
  awk '{ print tolower($0) }' <<<"$device"
}

# use_demo_environment ARGS: enters the environment, and sets `demo_build` to a folder in build/.
# shellcheck disable=SC2034 # ./dev reads these variables.
use_demo_environment() {
  local architectures torch_dir device
  device=$(requested_device "$@")
  if [[ ! $device =~ ^(cpu|rocm|hip) ]] && find_nvidia_card; then
    demo_build=cuda-demo
    # Without conda, the venv's PyTorch is a CUDA build already.
    if [[ -n $(conda_tool) ]]; then use_environment cuda; else use_environment cpu; fi
    cmake_arguments=("-DHEARTH_GPU_ARCHITECTURES=$architectures")
  elif [[ $device != cpu* ]] && find_amd_card; then
    demo_build=hip-demo
    install_system_packages >&2
    export PYTORCH_ROCM_ARCH=$architectures
    environment_id=$torch_dir
    cmake_arguments=("-DHEARTH_GPU_ARCHITECTURES=$architectures" "-DTorch_DIR=$torch_dir")
  else
    demo_build=cpu
    use_environment cpu
    return
  fi
  environment_id+=" $architectures"
  echo "dev: building for $architectures; ./dev demo --device cpu needs no GPU build" >&2
}
