// One process that splits each batch over its GPUs.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <c10/core/DeviceGuard.h>
#include <hearth/runtime/hardware_manager.hpp>
#include <torch/nn/module.h>

#include <future>

namespace hearth {
namespace detail {

/// `first`, and if that is a GPU, each other discrete one.
inline std::vector<c10::Device> parallel_devices(const HardwareInfo& machine, c10::Device first) {
  std::vector<c10::Device> devices{first};
  for (const AcceleratorInfo& card : machine.accelerators) {
    if (!card.integrated && card.device().type() == first.type() && card.device() != first) {
      devices.push_back(card.device());
    }
  }
  return devices;
}

/// A clone of `module` on `device`, whose gradients flow back to the module.
template <class Impl>
std::shared_ptr<Impl> replicate(const Impl& module, c10::Device device) {
  auto replica = std::dynamic_pointer_cast<Impl>(module.clone(device));
  TORCH_CHECK(replica, "data_parallel: ", module.name(), " must be Cloneable as its own type");
  // By position, since the clone of a `Sequential` loses the names of its modules.
  const auto link = [](const auto& copies, const auto& originals) {
    for (size_t i = 0; i < originals.size(); ++i) {
      const at::Tensor copy = copies.at(i).detach_();
      // The values are there already. This copy is for autograd to record.
      if (originals[i].requires_grad() && at::GradMode::is_enabled()) copy.copy_(originals[i]);
    }
  };
  link(replica->parameters(), module.parameters());
  link(replica->buffers(), module.buffers());
  return replica;
}

/// Gives each device a part of the rows. `module` and `input` are on the first, as is the result.
template <class Impl>
at::Tensor run_on_devices(Impl& module, const at::Tensor& input,
                          const std::vector<c10::Device>& devices) {
  if (devices.size() == 1) return module.forward(input);
  const AutocastGuard full_precision(devices.front().type(), Precision::FP32);
  // Every copy is queued before the first forward, which later ones would have to wait for.
  std::vector<at::Tensor> parts = input.chunk(std::ssize(devices));  // Few rows give fewer parts.
  std::vector<std::shared_ptr<Impl>> replicas(parts.size());
  for (size_t i = 1; i < parts.size(); ++i) {
    parts[i] = parts[i].to(devices[i]);
    replicas[i] = replicate(module, devices[i]);
  }

  const at::ThreadLocalState callers_state;
  std::vector<std::future<at::Tensor>> others;
  for (size_t i = 1; i < parts.size(); ++i) {
    others.push_back(std::async(std::launch::async, [&, i]() -> at::Tensor {
      const at::ThreadLocalStateGuard same_state(callers_state);
      const c10::DeviceGuard on_device(devices[i]);
      return replicas[i]->forward(parts[i]);
    }));
  }
  std::vector<at::Tensor> outputs{module.forward(parts.front())};
  for (auto& other : others) outputs.push_back(other.get().to(devices.front()));
  return at::cat(at::atleast_1d(outputs));
}

}  // namespace detail

/// Returns `module(input)` with the batch split over all of this process's discrete GPUs. The
/// result is on the manager's device. With fewer than two GPUs it is a plain call.
///
/// The module is `Cloneable`, and is copied to each other GPU on every call, so its buffers see
/// only the first part of the batch. A split batch runs without autocast. `DistributedDataParallel`
/// is faster.
template <class Module>
// NOLINTNEXTLINE(performance-unnecessary-value-param): a const holder has no `forward`.
at::Tensor data_parallel(const HardwareManager& hardware, Module module, const at::Tensor& input) {
  return detail::run_on_devices(*module, hardware.prepare_data(input),
                                detail::parallel_devices(hardware.hardware(), hardware.device()));
}

}  // namespace hearth
