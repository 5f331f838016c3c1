// The memory of CUDA, ROCm and MPS devices, through LibTorch's vendor-neutral interfaces.
#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/DeviceGuard.h>

#include "runtime/memory.hpp"
#include "runtime/torch_gpu.hpp"

namespace hearth::detail {
namespace {

class GpuMemory final : public DeviceMemory {
 public:
  explicit GpuMemory(c10::DeviceIndex index) : index_(index) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
  }

  void set_limit(uint64_t bytes, uint64_t total) override {
    const c10::DeviceGuard guard({c10::kCUDA, index_});
    set_gpu_memory_fraction(
        bytes == 0 ? 1 : static_cast<double>(bytes) / static_cast<double>(total), index_);
  }

  MemoryStats stats() override {
    const auto all = at::accelerator::getDeviceStats(index_);
    constexpr auto kTotal = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return {.allocated = static_cast<uint64_t>(all.allocated_bytes[kTotal].current),
            .peak = static_cast<uint64_t>(all.allocated_bytes[kTotal].peak),
            .reserved = static_cast<uint64_t>(all.reserved_bytes[kTotal].current)};
  }

  void reset_peak() override { at::accelerator::resetPeakStats(index_); }

  void clear_cache() override {
    const c10::DeviceGuard guard({c10::kCUDA, index_});
    at::accelerator::emptyCache();
  }

 private:
  c10::DeviceIndex index_;
};

class MpsMemory final : public DeviceMemory {
 public:
  void set_limit(uint64_t bytes, uint64_t total) override {
    constexpr double kLibTorchDefault = 1.7;  // times the recommended working set
    hooks_.setMemoryFraction(bytes == 0 ? kLibTorchDefault
                                        : static_cast<double>(bytes) / static_cast<double>(total));
  }

  MemoryStats stats() override {
    const uint64_t allocated = hooks_.getCurrentAllocatedMemory();
    peak_ = std::max(peak_, allocated);
    return {.allocated = allocated, .peak = peak_, .reserved = hooks_.getDriverAllocatedMemory()};
  }

  void reset_peak() override { peak_ = 0; }
  void clear_cache() override { hooks_.emptyCache(); }

 private:
  const at::MPSHooksInterface& hooks_ = at::detail::getMPSHooks();
  uint64_t peak_ = 0;
};

}  // namespace

std::unique_ptr<DeviceMemory> gpu_memory(c10::DeviceIndex index) {
  return std::make_unique<GpuMemory>(index);
}

std::unique_ptr<DeviceMemory> mps_memory() { return std::make_unique<MpsMemory>(); }

}  // namespace hearth::detail
