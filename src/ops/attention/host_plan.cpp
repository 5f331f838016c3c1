// Plans a mask on the CPU, in the least memory: each distinct pattern is stored once.
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>

#include <cstring>
#include <numeric>

#include "ops/attention/host_lists.hpp"
#include "ops/attention/packed_plan.hpp"
#include "ops/attention/plan.hpp"
#include "ops/attention/rule_tensor.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kBlock;
using kernels::attention::kFull;
using kernels::planning::span_of;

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
  DistinctItems<Pattern>& patterns;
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

/// Recognises a plan that is dense, or square and causal.
std::optional<Band> band_of(const Lists& lists, const std::vector<Pattern>& patterns,
                            int64_t queries, int64_t keys) {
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
      triangular =
          full == block && patterns[last] == pattern_of(causal, {keys, keys}, diagonal, diagonal);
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
  const FlatLists flat(lists);
  plan.insert(plan.end(), {tensor_of(flat.offsets, at::kLong), tensor_of(flat.blocks, at::kInt),
                           tensor_of(flat.patterns, at::kInt)});
}

/// Each pattern, followed by its transpose.
std::vector<Pattern> by_query_and_key(const std::vector<Pattern>& patterns) {
  std::vector<Pattern> both;
  both.reserve(2 * patterns.size());
  for (const Pattern& pattern : patterns) both.insert(both.end(), {pattern, transposed(pattern)});
  return both;
}

}  // namespace

std::vector<Tensor> plan_on_host(const MaskRule& rule, int64_t queries, int64_t keys,
                                 c10::Device device, bool packs) {
  const std::unique_ptr<HostRule> readable = rule.for_host();
  const auto query_blocks = kernels::ceil_div<int64_t>(queries, kBlock);
  const auto key_blocks = kernels::ceil_div<int64_t>(keys, kBlock);
  const int64_t planes = rule.batch * rule.heads;
  DistinctItems<Pattern> distinct;
  Lists by_query(planes * query_blocks);
  kernels::cpu::parallel_tasks(std::ssize(by_query), [&](int64_t list, int) {
    const int64_t plane = list / query_blocks;
    const int64_t block = list % query_blocks;
    ListPlanner{*readable,
                {queries, keys, plane / rule.heads, plane % rule.heads},
                span_of(block, block + 1, queries),
                distinct,
                by_query[list]}
        .visit(0, static_cast<int32_t>(key_blocks));
  });
  const std::vector<Pattern> patterns = distinct.renumbered(by_query, &Entry::pattern);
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
  plan.push_back(tensor_of(by_query_and_key(patterns), at::kLong));
  plan.push_back(packs ? pack_plan({by_query, patterns, queries, keys})
                       : at::empty({0}, at::kLong));
  for (Tensor& tensor : plan) tensor = upload(tensor, device);
  const std::optional<Band> band = rule.band(queries, keys);
  MaskPlan::append_facts(plan, rule, queries, keys,
                         band ? band : band_of(by_query, patterns, queries, keys));
  return plan;
}

}  // namespace hearth::detail
