// The lists and patterns of a plan while the host makes it.
#pragma once

#include <array>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "attention/params.hpp"

namespace hearth::detail {

/// The bit mask of a block: a word for each row.
using Pattern = std::array<uint64_t, kernels::attention::kBlock>;

/// Transposes a 64 x 64 matrix of bits, by exchanging the off-diagonal quarters of ever smaller
/// squares.
inline Pattern transposed(Pattern rows) {
  constexpr int kSide = kernels::attention::kBlock;
  uint64_t low = 0xffffffff;  // The left half of each square's columns.
  for (int half = kSide / 2; half > 0; half /= 2, low ^= low << half) {
    for (int square = 0; square < kSide; square += 2 * half) {
      for (int i = square; i < square + half; ++i) {
        const uint64_t differs = (rows[i] >> half ^ rows[i + half]) & low;
        rows[i] ^= differs << half;
        rows[i + half] ^= differs;
      }
    }
  }
  return rows;
}

struct Entry {
  int32_t block;
  int32_t pattern;
};

using Lists = std::vector<std::vector<Entry>>;

/// `Lists` as the arrays of `kernels::attention::BlockLists`.
struct FlatLists {
  explicit FlatLists(const Lists& lists) {
    for (const std::vector<Entry>& list : lists) {
      for (const Entry& entry : list) {
        blocks.push_back(entry.block);
        patterns.push_back(entry.pattern);
      }
      offsets.push_back(std::ssize(blocks));
    }
  }

  std::vector<int64_t> offsets{0};
  std::vector<int32_t> blocks;
  std::vector<int32_t> patterns;
};

/// Holds each distinct item once. A structured mask has only a few patterns, however long it is.
template <class Item>
class DistinctItems {
 public:
  /// Returns the item's number. Any thread may call it.
  int32_t add(const Item& item) {
    const std::scoped_lock lock(mutex_);
    const auto [found, added] = numbers_.try_emplace(item, static_cast<int32_t>(items_.size()));
    if (added) items_.push_back(&found->first);
    return found->second;
  }

  /// The items in the order of their first use in `lists`, whose field `number` it changes to
  /// match. So a plan does not depend on the order in which threads added them.
  std::vector<Item> renumbered(Lists& lists, int32_t Entry::* number) const {
    constexpr int32_t kUnused = -1;
    std::vector<int32_t> new_numbers(items_.size(), kUnused);
    std::vector<Item> ordered;
    ordered.reserve(items_.size());
    for (std::vector<Entry>& list : lists) {
      for (Entry& entry : list) {
        if (entry.*number == kernels::attention::kFull) continue;
        int32_t& renamed = new_numbers[entry.*number];
        if (renamed == kUnused) {
          renamed = static_cast<int32_t>(ordered.size());
          ordered.push_back(*items_[entry.*number]);
        }
        entry.*number = renamed;
      }
    }
    return ordered;
  }

 private:
  struct Hash {
    size_t operator()(const Item& item) const {
      return std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(item.data()), sizeof(Item)});
    }
  };

  std::mutex mutex_;
  std::unordered_map<Item, int32_t, Hash> numbers_;
  std::vector<const Item*> items_;
};

}  // namespace hearth::detail
