#include "emulator/device.hpp"

#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "ops/dispatch.hpp"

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

class GuardedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto block = std::make_unique<Block>(
        c10::GetDefaultCPUAllocator()->allocate(bytes + kGuardBytes), bytes);
    std::fill_n(static_cast<uint8_t*>(block->memory.get()), bytes + kGuardBytes, 0xff);
    void* address = block->memory.get();
    return {address, block.release(), release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Block {
    c10::DataPtr memory;
    size_t bytes;
  };

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    const auto* guard = static_cast<const uint8_t*>(block->memory.get()) + block->bytes;
    if (std::any_of(guard, guard + kGuardBytes, [](uint8_t byte) { return byte != 0xff; }))
      on_overrun();
  }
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
    : allocator_(c10::GetCPUAllocator()) {
  static GuardedAllocator guarded;
  c10::SetCPUAllocator(&guarded, kTopPriority);
  options() = with;
  detail::emulate_gpu(&card);
}

ScopedCard::~ScopedCard() {
  detail::emulate_gpu(nullptr);
  options() = {};
  c10::SetCPUAllocator(allocator_, kTopPriority);
}

}  // namespace hearth::emulator
