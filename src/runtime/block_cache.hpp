#pragma once

#include <c10/core/Allocator.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <mutex>

namespace hearth::detail {

/// Large freed blocks, kept because the system clears every page that it hands out again.
///
/// Blocks in use and kept together stay within 1.5 times the most that were ever in use, so
/// changing shapes cannot make it grow. The block that has waited longest goes first.
class BlockCache {
 public:
  /// malloc reuses smaller blocks well.
  static constexpr size_t kSmallest = size_t{256} << 10;

  /// `bytes` rounded up to one of eight sizes in each doubling.
  static size_t size_class(size_t bytes) {
    const size_t step = std::bit_floor(bytes) / 8;
    return (bytes + step - 1) / step * step;
  }

  struct Block {
    c10::DataPtr memory;
    size_t capacity = 0;
  };

  /// A block of at least `capacity`, and at most a quarter more. Without one, it makes room for a
  /// new block and returns no memory. Either way the result must come back through `give`.
  Block take(size_t capacity) {
    const std::scoped_lock lock(mutex_);
    Block block{{}, capacity};
    auto found = kept_.lower_bound(capacity);
    if (found != kept_.end() && found->first <= capacity + capacity / 4) {
      found = std::prev(kept_.upper_bound(found->first));  // The latest is the likeliest in cache.
      block = {std::move(found->second.memory), found->first};
      kept_bytes_ -= found->first;
      kept_.erase(found);
    }
    used_ += block.capacity;
    most_used_ = std::max(most_used_, used_);
    drop_down_to(most_used_ + most_used_ / 2 - used_);
    return block;
  }

  void give(Block block) {
    const std::scoped_lock lock(mutex_);
    used_ -= block.capacity;
    if (!block.memory) most_used_ = used_;  // That size was never had.
    if (!block.memory || !enabled) return;
    kept_.emplace(block.capacity, Kept{std::move(block.memory), ++clock_});
    kept_bytes_ += block.capacity;
  }

  void shrink_to(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    drop_down_to(bytes);
    if (bytes == 0) most_used_ = used_;
  }

  [[nodiscard]] size_t kept_bytes() const { return kept_bytes_; }

  /// For `fork`, which must not copy the cache in the middle of a change.
  std::mutex& mutex() { return mutex_; }

  std::atomic<bool> enabled{false};

 private:
  struct Kept {
    c10::DataPtr memory;
    uint64_t since;
  };

  void drop_down_to(size_t bytes) {
    while (kept_bytes_ > bytes) {
      const auto oldest =
          std::ranges::min_element(kept_, {}, [](const auto& entry) { return entry.second.since; });
      kept_bytes_ -= oldest->first;
      kept_.erase(oldest);
    }
  }

  std::mutex mutex_;
  std::multimap<size_t, Kept> kept_;
  std::atomic<size_t> kept_bytes_{0};
  size_t used_ = 0;
  size_t most_used_ = 0;
  uint64_t clock_ = 0;
};

}  // namespace hearth::detail
