// Not part of hearth.hpp, since on a GPU LibTorch it needs the vendor's headers.
#pragma once

#include <hearth/runtime/hardware_manager.hpp>

#ifdef HEARTH_WITH_GPU_LIBTORCH
#include <torch/nn/parallel/data_parallel.h>
#endif

namespace hearth {

/// `module(input)` with the batch split over all of this process's discrete GPUs, by LibTorch's
/// `data_parallel`. The result is on the manager's device. With fewer than two it is a plain call.
///
/// The module is `Cloneable`, and is copied to each GPU on every call. The copies run without
/// autocast, which their threads do not inherit. `DistributedDataParallel` is faster.
template <class Module>
at::Tensor data_parallel(const HardwareManager& hardware, Module module, const at::Tensor& input) {
  const at::Tensor placed = hardware.prepare_data(input);
#ifdef HEARTH_WITH_GPU_LIBTORCH
  std::vector<c10::Device> devices{hardware.device()};
  for (const AcceleratorInfo& card : hardware.hardware().accelerators) {
    if (!card.integrated && card.device() != hardware.device()) devices.push_back(card.device());
  }
  if (hardware.device().is_cuda() && devices.size() > 1) {
    const AutocastGuard alike(c10::kCUDA, Precision::FP32);
    return torch::nn::parallel::data_parallel(module, placed, devices);
  }
#endif
  return module->forward(placed);
}

}  // namespace hearth
