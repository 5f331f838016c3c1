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

/// Queries are reordered within chunks of up to this many.
constexpr int64_t kMostChunkQueries = 8192;
/// A chunk ends sooner if its queries' sets of keys have this many words, which bounds the memory.
constexpr int64_t kMostChunkWords = 1 << 19;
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

/// The sections of the tensor. It starts with the offset of each.
enum Section : uint8_t { QueryOrder, Offsets, Blocks, Patterns, KeyLists, Bits, kSections };

/// Whole blocks of queries of one plane, which are reordered among themselves.
struct QueryChunk {
  int64_t first_list;
  int64_t lists = 0;
};

std::vector<QueryChunk> chunks_of(const ListedMask& mask) {
  const auto query_blocks = kernels::ceil_div<int64_t>(mask.queries, kBlock);
  std::vector<QueryChunk> chunks;
  int64_t words = 0;
  for (int64_t list = 0; list < std::ssize(mask.lists); ++list) {
    const bool starts_plane = list % query_blocks == 0;
    if (starts_plane || chunks.back().lists * kBlock == kMostChunkQueries ||
        words >= kMostChunkWords) {
      chunks.push_back({list});
      words = 0;
    }
    ++chunks.back().lists;
    words += std::ssize(mask.lists[list]) * kBlock;
  }
  return chunks;
}

/// The keys that each query of a chunk sees.
std::vector<KeySet> keys_of(const ListedMask& mask, QueryChunk chunk) {
  const int64_t first_block = chunk.first_list % kernels::ceil_div<int64_t>(mask.queries, kBlock);
  std::vector<KeySet> rows(std::min(chunk.lists * kBlock, mask.queries - first_block * kBlock));
  for (int64_t query = 0; query < std::ssize(rows); ++query) {
    const std::vector<Entry>& list = mask.lists[chunk.first_list + query / kBlock];
    rows[query].reserve(list.size());
    for (const Entry& entry : list) {
      const uint64_t bits = entry.pattern == kFull
                                ? bit_span(0, mask.keys - 1 - int64_t{entry.block} * kBlock)
                                : mask.patterns[entry.pattern][query % kBlock];
      if (bits != 0) rows[query].push_back({entry.block, bits});
    }
  }
  return rows;
}

class Packer {
 public:
  Packer(const ListedMask& mask, const std::vector<QueryChunk>& chunks)
      : mask_(mask), lists_(mask.lists.size()) {
    kernels::cpu::parallel_tasks(std::ssize(chunks),
                                 [&](int64_t task, int /*thread*/) { pack_chunk(chunks[task]); });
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
    std::vector<int64_t> starts{kSections};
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
    return packed;
  }

 private:
  /// A key, and a bit for each query of a block that sees it.
  struct Column {
    int32_t key;
    uint64_t queries;
  };

  void pack_chunk(QueryChunk chunk) {
    const int64_t plane = chunk.first_list / query_blocks_;
    const int64_t first_query = chunk.first_list % query_blocks_ * kBlock;
    const std::vector<KeySet> rows = keys_of(mask_, chunk);
    const std::vector<int32_t> order = order_queries(rows);
    for (int64_t i = 0; i < std::ssize(order); ++i)
      order_[plane * mask_.queries + first_query + i] =
          static_cast<int32_t>(first_query + order[i]);
    for (int64_t first = 0; first < std::ssize(order); first += kBlock) {
      const auto queries =
          std::span(order).subspan(first, std::min<int64_t>(kBlock, std::ssize(order) - first));
      lists_[chunk.first_list + first / kBlock] =
          entries_of(columns_of(rows, queries), std::ssize(queries));
    }
  }

  /// The keys that a block of queries sees. Within a segment, those that the same strips see lie
  /// together.
  static std::vector<Column> columns_of(const std::vector<KeySet>& rows,
                                        std::span<const int32_t> queries) {
    std::map<int32_t, Pattern> by_block;
    for (size_t i = 0; i < queries.size(); ++i) {
      for (const KeyWord& word : rows[queries[i]]) by_block[word.block][i] = word.bits;
    }
    std::vector<Column> columns;
    for (const auto& [block, by_query] : by_block) {
      const Pattern by_key = transposed(by_query);
      for (int j = 0; j < kBlock; ++j) {
        if (by_key[j] != 0) columns.push_back({block * kBlock + j, by_key[j]});
      }
    }
    constexpr size_t kSegmentKeys = size_t{kernels::attention::kSegmentEntries} * kBlock;
    for (size_t first = 0; first < columns.size(); first += kSegmentKeys) {
      std::ranges::stable_sort(
          std::span(columns).subspan(first, std::min(kSegmentKeys, columns.size() - first)), {},
          [](const Column& column) { return strips_of(column.queries); });
    }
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
  const auto none = [] { return at::empty({0}, at::kLong); };
  // A call with fewer queries, as in decoding, seldom uses its plan often enough to repay this.
  if (mask.queries < kBlock) return none();
  const Work unpacked = unpacked_work(mask);
  const auto work = static_cast<double>(unpacked.done);
  if (static_cast<double>(unpacked.kept_entries) >= kDenseEnough * work * kStrip) return none();
  const std::vector<QueryChunk> chunks = chunks_of(mask);
  const QueryChunk sample = chunks[(chunks.size() - 1) / 2];
  if (has_no_structure(keys_of(mask, sample), kMostWorkLeft)) return none();
  Packer packer(mask, chunks);
  return packer.work() <= kMostWorkLeft * work ? packer.to_tensor() : none();
}

kernels::attention::PackedPlan packed_arrays(const at::Tensor& packed) {
  if (packed.numel() == 0) return {};
  const auto* const words = packed.const_data_ptr<int64_t>();
  const auto section = [&](Section which) -> const void* { return words + words[which]; };
  const auto ints = [&](Section which) { return static_cast<const int32_t*>(section(which)); };
  return {.query_order = ints(QueryOrder),
          .by_query = {static_cast<const int64_t*>(section(Offsets)), ints(Blocks), ints(Patterns)},
          .key_lists = ints(KeyLists),
          .bits = static_cast<const uint64_t*>(section(Bits))};
}

}  // namespace hearth::detail
