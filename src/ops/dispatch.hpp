// Chooses an op's path, and finds the kernels for it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <hearth/ops/path.hpp>

#include <functional>

#include "kernel_set.hpp"

namespace hearth::detail {

/// A tiny case that a GPU kernel must get right before it is trusted on a device.
struct Trial {
  /// Tells apart the builds of one op and type that a launch chooses between.
  int variant = 0;
  /// The outputs and gradients of the case on a path and a device, the same on every call. It must
  /// not draw from the default generators.
  std::function<std::vector<at::Tensor>(Path, c10::Device)> run;
};

/// Picks the path for a call whose first tensor is `like`, and records it for `last_path`.
/// `obstacle`, unless empty, says why no kernel takes these arguments. Throws if a forced path
/// cannot run.
Path choose_path(const char* op, const at::Tensor& like, const Trial& trial,
                 std::string obstacle = {});

/// Whether a call goes to LibTorch's op `peer`: if that can take it, and is faster or was forced.
/// Records that for `last_path`. Otherwise the op goes on to `choose_path`.
bool hand_over(const char* op, const char* peer, const std::function<bool()>& can_take,
               bool faster);

/// Whether this CPU has matrix units for a type. LibTorch uses those, and the kernels don't.
bool cpu_has_matrix_units(at::ScalarType dtype);

/// Whether LibTorch lets a GPU's float32 products round to TF32, which the manager sets.
bool allows_tf32();

/// Makes a device current in a scope, and gives the kernels and the stream to launch there.
class KernelLaunch {
 public:
  /// Throws if `path` has no kernels for `device`.
  KernelLaunch(Path path, c10::Device device);

  [[nodiscard]] const kernels::KernelSet& kernels() const { return *kernels_; }
  [[nodiscard]] void* stream() const { return stream_; }

 private:
  c10::DeviceGuard guard_;
  const kernels::KernelSet* kernels_;
  void* stream_ = nullptr;
};

/// Whether tensors on `device` are a GPU kernel's to take.
bool is_gpu(c10::Device device);

/// Whether the current stream of a GPU with kernels is recording a graph.
bool is_capturing(c10::Device device);

/// For tests: makes the ops treat the CPU as a new GPU with these kernels, or with null stops that.
HEARTH_API void emulate_gpu(const kernels::KernelSet* kernels);

}  // namespace hearth::detail
