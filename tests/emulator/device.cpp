#include "emulator/device.hpp"

#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "emulator/traffic.hpp"

// The build defines HEARTH_EMULATED_CARDS as HEARTH_CARD(name) for each card.
#define HEARTH_CARD(name)                \
  namespace hearth::kernels::gpu::name { \
  const KernelSet& kernel_set();         \
  }
HEARTH_EMULATED_CARDS
#undef HEARTH_CARD

namespace hearth::emulator {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kGuardBytes = 0;  // The sanitizer's own guards catch reads too.
#else
constexpr size_t kGuardBytes = 1024;
#endif

/// oneDNN allocates through the raw interface, so a block is known by its address alone.
class GuardedAllocator final : public c10::Allocator {
 public:
  static GuardedAllocator& instance() {
    static auto* const allocator = new GuardedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* address = c10::GetDefaultCPUAllocator()->raw_allocate(bytes + kGuardBytes);
    std::fill_n(static_cast<uint8_t*>(address), bytes + kGuardBytes, 0xff);
    const std::scoped_lock lock(mutex_);
    if (traffic_observer != nullptr)
      traffic_observer->on_allocation(address, static_cast<int64_t>(bytes));
    sizes_[address] = bytes;
    return {address, address, release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* address) {
    const std::scoped_lock lock(instance().mutex_);
    if (const auto block = instance().sizes_.extract(address)) {
      const auto* guard = static_cast<const uint8_t*>(address) + block.mapped();
      if (std::any_of(guard, guard + kGuardBytes, [](uint8_t byte) { return byte != 0xff; }))
        on_overrun();
    }
    c10::GetDefaultCPUAllocator()->raw_deallocate(address);
  }

  std::mutex mutex_;
  std::unordered_map<void*, size_t> sizes_;
};

constexpr uint8_t kTopPriority = 255;

}  // namespace

std::function<void()> on_overrun = [] {
  ADD_FAILURE() << "a kernel wrote past the end of a tensor";
};

const std::vector<const kernels::KernelSet*>& cards() {
#define HEARTH_CARD(name) &kernels::gpu::name::kernel_set(),
  static const std::vector<const kernels::KernelSet*> all{HEARTH_EMULATED_CARDS};
#undef HEARTH_CARD
  return all;
}

bool is_sanitized() { return kGuardBytes == 0; }

ScopedCard::ScopedCard(const kernels::KernelSet& card, const Options& with)
    : card_(card), allocator_(c10::GetCPUAllocator()) {
  c10::SetCPUAllocator(&GuardedAllocator::instance(), kTopPriority);
  options() = with;
  detail::install_backend(this);
}

ScopedCard::~ScopedCard() {
  detail::install_backend(nullptr);
  options() = {};
  c10::SetCPUAllocator(allocator_, kTopPriority);
}

}  // namespace hearth::emulator
