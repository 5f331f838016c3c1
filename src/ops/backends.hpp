// Finds the kernels for a path and a device.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>
#include <hearth/ops/detail/device_backend.hpp>

#include "kernel_set.hpp"

namespace hearth::detail {

#define HEARTH_ENUMERATOR(family) family,
enum class Family : uint8_t { HEARTH_ALL_FAMILIES(HEARTH_ENUMERATOR) };
#undef HEARTH_ENUMERATOR

using Families = c10::SmallVector<Family, 4>;

/// Why `path` has no kernels of all these families for `device`. Empty if it has.
std::string missing_kernels(Path path, c10::Device device, const Families& families);

/// Makes a device current in a scope, and gives the kernels and the stream to launch there.
class KernelLaunch {
 public:
  /// Throws unless `path` has kernels of these families for `device`.
  KernelLaunch(Path path, c10::Device device, const Families& families);

  [[nodiscard]] Path path() const { return path_; }
  [[nodiscard]] const kernels::KernelSet& kernels() const { return *kernels_; }
  [[nodiscard]] void* stream() const { return stream_; }

 private:
  c10::DeviceGuard guard_;
  Path path_;
  const kernels::KernelSet* kernels_ = nullptr;
  void* stream_ = nullptr;
};

/// The instruction set or the GPU back end of the kernels that `path` has for `device`.
const char* kernels_name(Path path, c10::Device device);

/// Whether LibTorch lets a GPU's float32 products round to TF32, which the manager sets.
bool allows_tf32();

}  // namespace hearth::detail
