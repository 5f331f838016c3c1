// Chooses an op's path, and finds the kernels for it.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/ScalarType.h>
#include <hearth/ops/path.hpp>

#include "kernel_set.hpp"

namespace hearth::detail {

/// Picks the path for a call and records it for `last_path`. `obstacle`, unless empty, says why no
/// kernel takes these arguments. Throws if a forced path cannot run.
Path choose_path(const char* op, c10::Device device, c10::ScalarType dtype,
                 std::string obstacle = {});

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

}  // namespace hearth::detail
