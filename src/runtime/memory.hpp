// One interface to the tensor memory of each kind of device.
#pragma once

#include <hearth/runtime/hardware_manager.hpp>

namespace hearth::detail {

class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;

  /// Allocations beyond `bytes` of `total` throw c10::OutOfMemoryError. 0 lifts the limit.
  virtual void set_limit(uint64_t bytes, uint64_t total) = 0;
  /// Leaves `limit` at 0.
  virtual MemoryStats stats() = 0;
  virtual void reset_peak() = 0;
  virtual void clear_cache() = 0;
};

/// Wraps LibTorch's CPU allocator on the first call, for the rest of the process.
std::unique_ptr<DeviceMemory> cpu_memory();
std::unique_ptr<DeviceMemory> gpu_memory(c10::DeviceIndex index);
std::unique_ptr<DeviceMemory> mps_memory();

bool any_manager_lives();

/// Whether the CPU's allocator keeps large freed blocks.
void set_cpu_memory_reuse(bool on);

}  // namespace hearth::detail
