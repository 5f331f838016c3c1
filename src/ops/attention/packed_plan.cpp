// The queries are reordered so that a block of them sees few keys, and each block then lists
// exactly those keys. Work is counted as the kernel does it: in keys times strips of queries.
#include "ops/attention/packed_plan.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <span>

#include "attention/mask_rules.hpp"
#include "ops/attention/query_order.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kBlock;
using kernels::attention::kFull;
using kernels::attention::kNoKey;
using kernels::attention::kStrip;
using kernels::planning::bit_span;
using KeyList = std::array<int32_t, kBlock>;

/// Queries are reordered within chunks of this many, which bounds the memory that it takes.
constexpr int64_t kChunkQueries = 8192;
/// Packing is not tried on a mask that already keeps this share of what the kernel computes.
constexpr double kDenseEnough = 0.6;
/// Gathering a key and scattering its gradients, in the units of the work.
constexpr double kWorkPerGatheredKey = 0.4;
/// A packed plan is kept if it leaves at most this share of the work.
constexpr double kMostWorkLeft = 0.85;

/// The first and the last strip in which `bits` has a bit.
std::pair<int, int> strips_of(uint64_t bits) {
  return {std::countr_zero(bits) / kStrip, (std::bit_width(bits) - 1) / kStrip};
}

/// The work of a block, whose pattern may have either side along its rows.
int64_t work_of(const Pattern& pattern) {
  int64_t work = 0;
  for (int first = 0; first < kBlock; first += kStrip) {
    uint64_t bits = 0;
    for (int i = first; i < first + kStrip; ++i) bits |= pattern[i];
    if (bits != 0) work += int64_t{kStrip} * (strips_of(bits).second - strips_of(bits).first + 1);
  }
  return work;
}

struct Work {
  int64_t done = 0;
  int64_t kept_entries = 0;
};

Work unpacked_work(const ListedMask& mask) {
  std::vector<Work> by_pattern;
  for (const Pattern& pattern : mask.patterns) {
    Work& work = by_pattern.emplace_back(Work{.done = work_of(pattern)});
    for (const uint64_t row : pattern) work.kept_entries += std::popcount(row);
  }
  constexpr Work kOfFullBlock{.done = kBlock * kBlock / kStrip,
                              .kept_entries = int64_t{kBlock} * kBlock};
  Work total;
  for (const std::vector<Entry>& list : mask.lists) {
    for (const Entry& entry : list) {
      const Work& work = entry.pattern == kFull ? kOfFullBlock : by_pattern[entry.pattern];
      total.done += work.done;
      total.kept_entries += work.kept_entries;
    }
  }
  return total;
}

/// The sections of the tensor. It starts with the offset of each, and `most_entries`.
enum Section : uint8_t { QueryOrder, Offsets, Blocks, Patterns, KeyLists, Bits, kSections };
constexpr int64_t kMostEntriesWord = kSections;

class Packer {
 public:
  explicit Packer(const ListedMask& mask) : mask_(mask), lists_(mask.lists.size()) {
    const auto chunks = kernels::ceil_div(mask.queries, kChunkQueries);
    kernels::cpu::parallel_tasks(planes_ * chunks, [&](int64_t task, int /*thread*/) {
      pack_chunk(task / chunks, task % chunks * kChunkQueries);
    });
  }

  [[nodiscard]] double work() const {
    return static_cast<double>(work_) + kWorkPerGatheredKey * static_cast<double>(gathered_keys_);
  }

  at::Tensor to_tensor() {
    const std::vector<KeyList> key_lists = key_lists_.renumbered(lists_, &Entry::block);
    const std::vector<Pattern> patterns = patterns_.renumbered(lists_, &Entry::pattern);
    const FlatLists flat(lists_);
    const auto bytes = [](const auto& values) { return std::as_bytes(std::span(values)); };
    const std::array<std::span<const std::byte>, kSections> sections{
        bytes(order_),        bytes(flat.offsets), bytes(flat.blocks),
        bytes(flat.patterns), bytes(key_lists),    bytes(patterns)};
    std::vector<int64_t> starts{kMostEntriesWord + 1};
    for (const auto& section : sections)
      starts.push_back(starts.back() +
                       kernels::ceil_div<int64_t>(std::ssize(section), sizeof(int64_t)));

    at::Tensor packed = at::empty({starts.back()}, at::kLong).zero_();
    auto* const words = packed.mutable_data_ptr<int64_t>();
    for (int section = 0; section < kSections; ++section) {
      words[section] = starts[section];
      std::ranges::copy(sections.at(section),
                        reinterpret_cast<std::byte*>(words + starts[section]));
    }
    words[kMostEntriesWord] = std::ssize(*std::ranges::max_element(lists_, {}, std::ranges::size));
    return packed;
  }

 private:
  /// A key, and a bit for each query of a block that sees it.
  struct Column {
    int32_t key;
    uint64_t queries;
  };

  [[nodiscard]] KeySet keys_of(int64_t plane, int64_t query) const {
    const std::vector<Entry>& list = mask_.lists[plane * query_blocks_ + query / kBlock];
    KeySet keys;
    keys.reserve(list.size());
    for (const Entry& entry : list) {
      const uint64_t bits = entry.pattern == kFull
                                ? bit_span(0, mask_.keys - 1 - int64_t{entry.block} * kBlock)
                                : mask_.patterns[entry.pattern][query % kBlock];
      if (bits != 0) keys.push_back({entry.block, bits});
    }
    return keys;
  }

  void pack_chunk(int64_t plane, int64_t first_query) {
    std::vector<KeySet> rows(std::min(kChunkQueries, mask_.queries - first_query));
    for (int64_t i = 0; i < std::ssize(rows); ++i) rows[i] = keys_of(plane, first_query + i);
    const std::vector<int32_t> order = order_queries(rows);
    for (int64_t i = 0; i < std::ssize(order); ++i)
      order_[plane * mask_.queries + first_query + i] =
          static_cast<int32_t>(first_query + order[i]);
    for (int64_t first = 0; first < std::ssize(order); first += kBlock) {
      const auto queries =
          std::span(order).subspan(first, std::min<int64_t>(kBlock, std::ssize(order) - first));
      lists_[plane * query_blocks_ + (first_query + first) / kBlock] =
          entries_of(columns_of(rows, queries), std::ssize(queries));
    }
  }

  /// The keys that a block of queries sees. Those that the same strips see lie together.
  static std::vector<Column> columns_of(const std::vector<KeySet>& rows,
                                        std::span<const int32_t> queries) {
    std::map<int32_t, Pattern> by_block;
    for (size_t i = 0; i < queries.size(); ++i) {
      for (const KeyWord& word : rows[queries[i]]) by_block[word.block][i] = word.bits;
    }
    constexpr int kStrips = kBlock / kStrip;
    std::array<std::vector<Column>, size_t{kStrips} * kStrips> by_strips;
    for (const auto& [block, by_query] : by_block) {
      const Pattern by_key = transposed(by_query);
      for (int j = 0; j < kBlock; ++j) {
        if (by_key[j] == 0) continue;
        const auto [first, last] = strips_of(by_key[j]);
        by_strips.at(first * kStrips + last).push_back({block * kBlock + j, by_key[j]});
      }
    }
    std::vector<Column> columns;
    for (const auto& some : by_strips) columns.insert(columns.end(), some.begin(), some.end());
    return columns;
  }

  std::vector<Entry> entries_of(const std::vector<Column>& columns, int64_t query_count) {
    const uint64_t all_queries = bit_span(0, query_count - 1);
    std::vector<Entry> entries;
    for (size_t first = 0; first < columns.size(); first += kBlock) {
      KeyList keys;
      keys.fill(kNoKey);
      Pattern pattern{};
      bool full = true;
      for (size_t j = 0; j < kBlock && first + j < columns.size(); ++j) {
        keys[j] = columns[first + j].key;
        pattern[j] = columns[first + j].queries;
        full = full && pattern[j] == all_queries;
      }
      work_ += work_of(pattern);
      entries.push_back({key_lists_.add(keys), full ? kFull : patterns_.add(pattern)});
    }
    gathered_keys_ += std::ssize(columns);
    return entries;
  }

  const ListedMask& mask_;
  Lists lists_;
  int64_t query_blocks_ = kernels::ceil_div<int64_t>(mask_.queries, kBlock);
  int64_t planes_ = std::ssize(lists_) / query_blocks_;
  std::vector<int32_t> order_ = std::vector<int32_t>(planes_ * mask_.queries);
  DistinctItems<KeyList> key_lists_;
  DistinctItems<Pattern> patterns_;
  std::atomic<int64_t> work_ = 0;
  std::atomic<int64_t> gathered_keys_ = 0;
};

}  // namespace

at::Tensor pack_plan(const ListedMask& mask) {
  // A call with fewer queries, as in decoding, seldom uses its plan often enough to repay this.
  if (mask.queries >= kBlock) {
    const Work unpacked = unpacked_work(mask);
    const auto work = static_cast<double>(unpacked.done);
    if (static_cast<double>(unpacked.kept_entries) < kDenseEnough * work * kStrip) {
      Packer packer(mask);
      if (packer.work() <= kMostWorkLeft * work) return packer.to_tensor();
    }
  }
  return at::empty({0}, at::kLong);
}

kernels::attention::PackedPlan packed_arrays(const at::Tensor& packed) {
  if (packed.numel() == 0) return {};
  const auto* const words = packed.const_data_ptr<int64_t>();
  const auto section = [&](Section which) -> const void* { return words + words[which]; };
  const auto ints = [&](Section which) { return static_cast<const int32_t*>(section(which)); };
  return {.query_order = ints(QueryOrder),
          .by_query = {static_cast<const int64_t*>(section(Offsets)), ints(Blocks), ints(Patterns)},
          .key_lists = ints(KeyLists),
          .bits = static_cast<const uint64_t*>(section(Bits)),
          .most_entries = words[kMostEntriesWord]};
}

}  // namespace hearth::detail
