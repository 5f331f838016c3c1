#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/runtime/detail/placement.hpp>
#include <torch/nn/module.h>

namespace hearth::detail {

at::Tensor Placement::place_tensor(const at::Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  if (pin_only)
    return tensor.is_cpu() && tensor.layout() == at::kStrided ? tensor.pin_memory() : tensor;
  const DeviceBackend& backend = backend_of(device);
  const bool narrow = !backend.has_float64() && tensor.scalar_type() == at::kDouble;
  // A copy to a GPU is ordered on its stream. One from it must finish before the host reads.
  at::Tensor placed = (narrow ? tensor.to(at::kFloat) : tensor)
                          .to(at::TensorOptions(device), /*non_blocking=*/backend.has_streams());
  if (!channels_last || placed.layout() != at::kStrided) return placed;
  if (placed.dim() == 4) return placed.contiguous(at::MemoryFormat::ChannelsLast);
  return placed.dim() == 5 ? placed.contiguous(at::MemoryFormat::ChannelsLast3d) : placed;
}

void Placement::place_model(torch::nn::Module& model) const {
  const at::NoGradGuard no_grad;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      tensor.set_data(place_tensor(tensor));
      if (tensor.is_leaf() && tensor.grad().defined()) {
        tensor.mutable_grad() = place_tensor(tensor.grad());
      }
    }
  }
  model.to(device);  // Modules such as LSTM repack their weights in this call.
}

}  // namespace hearth::detail
