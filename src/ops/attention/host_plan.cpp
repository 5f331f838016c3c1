// Plans a mask on the CPU, in the least memory: each distinct pattern is stored once.
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <cstring>
#include <mutex>
#include <numeric>
#include <unordered_map>

#include "ops/attention/plan.hpp"
#include "ops/attention/rule_tensor.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kBlock;
using kernels::attention::kFull;
using kernels::planning::span_of;
using Pattern = std::array<uint64_t, kBlock>;

/// Transposes a 64 x 64 matrix of bits.
/// Exchanges the off-diagonal quarters of ever smaller squares.
Pattern transposed(Pattern rows) {
  uint64_t low = 0xffffffff;  // The left half of each square's columns.
  for (int half = kBlock / 2; half > 0; half /= 2, low ^= low << half) {
    for (int i = 0; i < kBlock; ++i) {
      if ((i & half) != 0) continue;
      const uint64_t differs = (rows[i] >> half ^ rows[i + half]) & low;
      rows[i] ^= differs << half;
      rows[i + half] ^= differs;
    }
  }
  return rows;
}

/// Each distinct pattern once. A structured mask has only a few, however long it is.
class PatternTable {
 public:
  int32_t add(const Pattern& pattern) {
    const std::scoped_lock lock(mutex_);
    const auto [found, added] =
        indices_.try_emplace(pattern, static_cast<int32_t>(indices_.size()));
    if (added) by_query_and_key.insert(by_query_and_key.end(), {pattern, transposed(pattern)});
    return found->second;
  }

  std::vector<Pattern> by_query_and_key;  ///< Each pattern, followed by its transpose.

 private:
  struct Hash {
    size_t operator()(const Pattern& pattern) const {
      return std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(pattern.data()), sizeof(Pattern)});
    }
  };

  std::mutex mutex_;
  std::unordered_map<Pattern, int32_t, Hash> indices_;
};

struct Entry {
  int32_t block;
  int32_t pattern;
};

using Lists = std::vector<std::vector<Entry>>;

template <class AnyRule>
Pattern pattern_of(const AnyRule& rule, const MaskPlane& plane, Span queries, Span keys) {
  Pattern pattern;
  for (int i = 0; i < kBlock; ++i) {
    pattern[i] = i < queries.size() ? kernels::planning::pattern_word(rule, plane, queries, keys, i)
                                    : pattern[i - 1];
  }
  return pattern;
}

/// Lists one query block's key blocks. It halves a range of keys until the rule knows its cover.
struct ListPlanner {
  const HostRule& rule;
  MaskPlane plane;
  Span queries;
  PatternTable& patterns;
  std::vector<Entry>& entries;

  void visit(int32_t begin, int32_t end) const {
    if (begin == end) return;
    const Span keys = span_of(begin, end, plane.keys);
    const Cover cover = rule.cover(plane, queries, keys);
    if (cover == Cover::Empty) return;
    if (cover == Cover::Full) {
      for (int32_t block = begin; block < end; ++block) entries.push_back({block, kFull});
    } else if (end - begin > 1) {
      visit(begin, std::midpoint(begin, end));
      visit(std::midpoint(begin, end), end);
    } else {
      const Pattern pattern = pattern_of(rule, plane, queries, keys);
      const auto all_rows_are = [&](uint64_t bits) {
        return std::ranges::count(pattern, bits) == kBlock;
      };
      if (all_rows_are(0)) return;
      const bool full = all_rows_are(bit_span(0, keys.size() - 1));
      entries.push_back({begin, full ? kFull : patterns.add(pattern)});
    }
  }
};

/// Threads add patterns in any order. Numbered by their first use, they make the same plan each
/// time.
void renumber_patterns(Lists& lists, std::vector<Pattern>& by_query_and_key) {
  std::vector<std::optional<int32_t>> numbers(by_query_and_key.size() / 2);
  std::vector<Pattern> ordered;
  ordered.reserve(by_query_and_key.size());
  for (std::vector<Entry>& list : lists) {
    for (Entry& entry : list) {
      if (entry.pattern == kFull) continue;
      std::optional<int32_t>& number = numbers[entry.pattern];
      if (!number) {
        number = static_cast<int32_t>(ordered.size() / 2);
        const auto pair = by_query_and_key.begin() + int64_t{2} * entry.pattern;
        ordered.insert(ordered.end(), pair, pair + 2);
      }
      entry.pattern = *number;
    }
  }
  by_query_and_key = std::move(ordered);
}

/// Recognises a plan that is dense, or square and causal.
std::optional<Band> band_of(const Lists& lists, const PatternTable& patterns, int64_t queries,
                            int64_t keys) {
  const kernels::planning::Window causal{.left = keys, .right = 0, .top_left = true};
  const auto query_blocks = kernels::ceil_div<int64_t>(queries, kBlock);
  const auto key_blocks = kernels::ceil_div<int64_t>(keys, kBlock);
  bool dense = true;
  bool triangular = queries == keys;
  for (int64_t list = 0; list < std::ssize(lists) && (dense || triangular); ++list) {
    const std::vector<Entry>& entries = lists[list];
    const int64_t full = std::ranges::count(entries, kFull, &Entry::pattern);
    const int64_t block = list % query_blocks;
    dense = dense && full == key_blocks;
    triangular = triangular && std::ssize(entries) == block + 1 && entries.back().block == block;
    if (!triangular) continue;
    // The blocks before the diagonal must be full, and the one on it a triangle.
    const Span diagonal = span_of(block, block + 1, keys);
    const int32_t last = entries.back().pattern;
    if (last == kFull) {
      triangular = diagonal.size() == 1 && full == block + 1;
    } else {
      triangular = full == block && patterns.by_query_and_key[2 * last] ==
                                        pattern_of(causal, {keys, keys}, diagonal, diagonal);
    }
  }
  if (dense) return Band{-queries, keys};
  return triangular ? std::optional(Band{-queries, 0}) : std::nullopt;
}

template <class T>
Tensor tensor_of(const std::vector<T>& values, at::ScalarType dtype) {
  const size_t bytes = values.size() * sizeof(T);
  Tensor tensor = at::empty({static_cast<int64_t>(bytes / c10::elementSize(dtype))}, dtype);
  if (bytes > 0) std::memcpy(tensor.mutable_data_ptr(), values.data(), bytes);
  return tensor;
}

void append_lists(std::vector<Tensor>& plan, const Lists& lists) {
  std::vector<int64_t> offsets{0};
  std::vector<int32_t> blocks;
  std::vector<int32_t> patterns;
  for (const std::vector<Entry>& list : lists) {
    for (const Entry& entry : list) {
      blocks.push_back(entry.block);
      patterns.push_back(entry.pattern);
    }
    offsets.push_back(std::ssize(blocks));
  }
  plan.insert(plan.end(), {tensor_of(offsets, at::kLong), tensor_of(blocks, at::kInt),
                           tensor_of(patterns, at::kInt)});
}

}  // namespace

std::vector<Tensor> plan_on_host(const MaskRule& rule, int64_t queries, int64_t keys,
                                 c10::Device device) {
  const std::unique_ptr<HostRule> readable = rule.for_host();
  const auto query_blocks = kernels::ceil_div<int64_t>(queries, kBlock);
  const auto key_blocks = kernels::ceil_div<int64_t>(keys, kBlock);
  const int64_t planes = rule.batch * rule.heads;
  PatternTable patterns;
  Lists by_query(planes * query_blocks);
  kernels::cpu::parallel_tasks(std::ssize(by_query), [&](int64_t list, int) {
    const int64_t plane = list / query_blocks;
    const int64_t block = list % query_blocks;
    ListPlanner{*readable,
                {queries, keys, plane / rule.heads, plane % rule.heads},
                span_of(block, block + 1, queries),
                patterns,
                by_query[list]}
        .visit(0, static_cast<int32_t>(key_blocks));
  });
  renumber_patterns(by_query, patterns.by_query_and_key);
  Lists by_key(planes * key_blocks);
  for (int64_t list = 0; list < std::ssize(by_query); ++list) {
    for (const Entry& entry : by_query[list]) {
      by_key[list / query_blocks * key_blocks + entry.block].push_back(
          {static_cast<int32_t>(list % query_blocks), entry.pattern});
    }
  }

  const c10::InferenceMode usable_in_training(false);
  std::vector<Tensor> plan;
  append_lists(plan, by_query);
  append_lists(plan, by_key);
  plan.push_back(tensor_of(patterns.by_query_and_key, at::kLong));
  for (Tensor& tensor : plan) tensor = upload(tensor, device);
  const std::optional<Band> band = rule.band(queries, keys);
  MaskPlan::append_facts(plan, rule, queries, keys,
                         band ? band : band_of(by_query, patterns, queries, keys));
  return plan;
}

}  // namespace hearth::detail
