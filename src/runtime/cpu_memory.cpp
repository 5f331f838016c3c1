// Counts the CPU's tensor memory, holds it to a budget, and reuses large blocks.
#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>
#include <hearth/detail/huge_pages.hpp>
#include <pthread.h>

#include <array>
#include <atomic>
#include <mutex>

#include "device/text.hpp"
#include "runtime/block_cache.hpp"
#include "runtime/memory.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace hearth::detail {
namespace {

class BudgetAllocator final : public c10::Allocator {
 public:
  /// Never destroyed, since tensors may outlive everything else.
  static BudgetAllocator& instance() {
    static auto* const allocator = new BudgetAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, c10::kCPU};
    reserve(bytes);
    try {
      Block block = obtain(bytes);
      void* address = block.memory.get();
      Shard& shard = shard_of(address);
      const std::scoped_lock lock(shard.mutex);
      shard.blocks.emplace(address, std::move(block));
      return {address, address, release, c10::kCPU};
    } catch (...) {
      allocated -= bytes;
      throw;
    }
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::atomic<uint64_t> allocated{0};
  std::atomic<uint64_t> peak{0};
  std::atomic<uint64_t> limit{0};
  BlockCache cache;

 private:
  struct Block {
    c10::DataPtr memory;
    size_t bytes = 0;
    size_t capacity = 0;  ///< 0 unless it belongs to the cache.
  };

  struct alignas(64) Shard {
    std::mutex mutex;
    ska::flat_hash_map<void*, Block> blocks;
  };

  BudgetAllocator() : inner_(c10::GetCPUAllocator()) {
    c10::SetCPUAllocator(this, /*priority=*/std::numeric_limits<uint8_t>::max());
    pthread_atfork(lock_all, unlock_all, unlock_all);
  }

  /// A forked child has one thread, so a mutex that another held would stay locked for ever. No
  /// other code holds two of these at once.
  static void lock_all() {
    instance().cache.mutex().lock();
    for (Shard& shard : instance().shards_) shard.mutex.lock();
  }

  static void unlock_all() {
    for (Shard& shard : instance().shards_) shard.mutex.unlock();
    instance().cache.mutex().unlock();
  }

  Shard& shard_of(void* address) {
    return shards_[(reinterpret_cast<uintptr_t>(address) * 0x9e3779b97f4a7c15U) >> 58];
  }

  Block obtain(size_t bytes) {
    Block block{{}, bytes};
    if (bytes >= BlockCache::kSmallest && bytes < size_t{1} << 60 && cache.enabled) {
      BlockCache::Block taken = cache.take(BlockCache::size_class(bytes));
      block = {std::move(taken.memory), bytes, taken.capacity};
    }
    if (block.memory) return block;
    const uint64_t budget = limit;
    const uint64_t used = std::min<uint64_t>(allocated, budget);
    if (budget > 0 && cache.kept_bytes() > budget - used) cache.shrink_to(budget - used);
    const size_t size = std::max(bytes, block.capacity);
    try {
      block.memory = inner_->allocate(size);
    } catch (...) {
      if (block.capacity > 0) cache.give({{}, block.capacity});
      if (cache.kept_bytes() == 0) throw;
      cache.shrink_to(0);
      return obtain(bytes);
    }
    advise_huge_pages(block.memory.get(), size);
    return block;
  }

  void reserve(size_t bytes) {
    const uint64_t budget = limit;
    uint64_t before = allocated;
    do {
      TORCH_CHECK_WITH(OutOfMemoryError,
                       budget == 0 || (before <= budget && bytes <= budget - before),
                       "CPU out of memory: tried to allocate ", format_bytes(bytes), " with ",
                       format_bytes(before), " in use, against a budget of ", format_bytes(budget),
                       " (HardwareConfig::memory_fraction)");
    } while (!allocated.compare_exchange_weak(before, before + bytes));
    uint64_t highest = peak;
    while (highest < before + bytes && !peak.compare_exchange_weak(highest, before + bytes)) {
    }
  }

  /// Sizes are kept in a table and not in a header: oneDNN frees through whichever allocator is
  /// current, so blocks arrive here that this one never made.
  static void release(void* address) {
    if (address == nullptr) return;
    BudgetAllocator& self = instance();
    Block block;
    {
      Shard& shard = self.shard_of(address);
      const std::scoped_lock lock(shard.mutex);
      if (const auto found = shard.blocks.find(address); found != shard.blocks.end()) {
        block = std::move(found->second);
        shard.blocks.erase(found);
      }
    }
    if (block.bytes == 0) self.inner_->raw_deallocate(address);
    if (block.capacity > 0) self.cache.give({std::move(block.memory), block.capacity});
    self.allocated -= block.bytes;
  }

  c10::Allocator* inner_;
  std::array<Shard, 64> shards_;
};

class CpuMemory final : public DeviceMemory {
 public:
  void set_limit(uint64_t bytes, uint64_t /*total*/) override { allocator_.limit = bytes; }

  MemoryStats stats() override {
    const uint64_t allocated = allocator_.allocated;
    return {.allocated = allocated,
            .peak = allocator_.peak,
            .reserved = allocated + allocator_.cache.kept_bytes()};
  }

  void reset_peak() override { allocator_.peak = allocator_.allocated.load(); }

  void clear_cache() override {
    allocator_.cache.shrink_to(0);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  }

 private:
  BudgetAllocator& allocator_ = BudgetAllocator::instance();
};

}  // namespace

void set_cpu_memory_reuse(bool on) {
  BlockCache& cache = BudgetAllocator::instance().cache;
  cache.enabled = on;
  if (!on) cache.shrink_to(0);
}

std::unique_ptr<DeviceMemory> cpu_memory() { return std::make_unique<CpuMemory>(); }

}  // namespace hearth::detail
