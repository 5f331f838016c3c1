#include "ops/attention/plan.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <numeric>
#include <unordered_map>

#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kBlock;
using kernels::attention::kFull;
using Pattern = std::array<uint64_t, kBlock>;

/// Exchanges the off-diagonal quarters of ever smaller squares.
Pattern transposed(Pattern rows) {
  uint64_t low = 0xffffffff;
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
    if (added) both_ways.insert(both_ways.end(), {pattern, transposed(pattern)});
    return found->second;
  }

  std::vector<Pattern> both_ways;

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

Span span_of(int64_t first_block, int64_t end_block, int64_t length) {
  return {first_block * kBlock, std::min(end_block * kBlock, length) - 1};
}

Pattern pattern_of(const MaskRule& rule, const MaskPlane& plane, Span queries, Span keys) {
  const uint64_t inside = bit_span(0, keys.last - keys.first);
  Pattern pattern;
  for (int i = 0; i < kBlock; ++i) {
    pattern[i] = queries.first + i <= queries.last
                     ? rule.row(plane, queries.first + i, keys) & inside
                     : pattern[i - 1];
  }
  return pattern;
}

/// Lists one query block's key blocks, by halving whatever the rule cannot judge as a whole.
struct RowPlanner {
  const MaskRule& rule;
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
      const auto all = [&](uint64_t bits) { return std::ranges::count(pattern, bits) == kBlock; };
      if (all(0)) return;
      entries.push_back(
          {begin, all(bit_span(0, keys.last - keys.first)) ? kFull : patterns.add(pattern)});
    }
  }
};

MaskKind kind_of(const Lists& lists, const PatternTable& patterns, int64_t queries, int64_t keys) {
  const Rule causal = window_rule(std::nullopt, 0, Alignment::TopLeft);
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
    const Span own = span_of(block, block + 1, keys);
    const int32_t last = entries.back().pattern;
    triangular = last == kFull ? own.first == own.last && full == block + 1
                               : full == block && patterns.both_ways[2 * last] ==
                                                      pattern_of(*causal, {keys, keys}, own, own);
  }
  if (dense) return MaskKind::Dense;
  return triangular ? MaskKind::CausalTopLeft : MaskKind::General;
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

std::vector<Tensor> mask_plan(const Tensor& mask) {
  const Rule rule = array_rule(mask, 1, /*copy=*/false);
  return plan_mask(*rule, mask.size(-2), mask.size(-1), mask.device());
}

std::vector<Tensor> window_plan(int64_t q_len, int64_t k_len, std::optional<int64_t> left,
                                std::optional<int64_t> right, std::optional<c10::Device> device) {
  return plan_mask(*window_rule(left, right, Alignment::BottomRight), q_len, k_len,
                   device.value_or(at::kCPU));
}

}  // namespace

std::vector<Tensor> plan_mask(const MaskRule& rule, int64_t queries, int64_t keys,
                              c10::Device device) {
  TORCH_CHECK(std::min(queries, keys) >= 0 &&
                  std::max(queries, keys) <= std::numeric_limits<int32_t>::max(),
              "AttentionMask: the lengths are ", queries, " and ", keys,
              "; expected 0 to 2^31 - 1");
  rule.check(queries, keys);
  const auto query_blocks = kernels::ceil_div<int64_t>(queries, kBlock);
  const auto key_blocks = kernels::ceil_div<int64_t>(keys, kBlock);
  const int64_t planes = rule.batch * rule.heads;
  PatternTable patterns;
  Lists by_query(planes * query_blocks);
  kernels::cpu::parallel_tasks(std::ssize(by_query), [&](int64_t list, int) {
    const int64_t plane = list / query_blocks;
    const int64_t block = list % query_blocks;
    RowPlanner{rule,
               {queries, keys, plane / rule.heads, plane % rule.heads},
               span_of(block, block + 1, queries),
               patterns,
               by_query[list]}
        .visit(0, static_cast<int32_t>(key_blocks));
  });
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
  plan.push_back(tensor_of(patterns.both_ways, at::kLong));
  const auto kind = static_cast<int64_t>(kind_of(by_query, patterns, queries, keys));
  plan.push_back(
      at::empty({plan.back().size(0), rule.batch, rule.heads, queries, keys, kind, 0}, at::kLong));
  for (Tensor& tensor : plan) tensor = tensor.to(device);  // This waits, so any stream may use it.
  return plan;
}

MaskPlan::MaskPlan(const ArgumentCheck& check, at::TensorList tensors) : tensors_(tensors) {
  constexpr const char* kAdvice = "; pass the result of mask_plan or window_plan unchanged";
  TORCH_CHECK(tensors.size() == kFacts + 1, check.op(), ": the plan has ", tensors.size(),
              " tensors, not ", kFacts + 1, kAdvice);
  for (size_t i = 0; i <= kFacts; ++i) {
    check.placed("the plan", tensors[i]);
    const at::ScalarType type = i >= kBits || i % kArrays == Offsets ? at::kLong : at::kInt;
    TORCH_CHECK(tensors[i].scalar_type() == type && tensors[i].dim() == (i == kFacts ? 7 : 1) &&
                    tensors[i].is_contiguous(),
                check.op(), ": tensor ", i, " of the plan has the wrong type or layout", kAdvice);
  }
  for (const Side side : {ByQuery, ByKey}) {
    const c10::SymInt lists = batch() * heads() * blocks_in(side == ByQuery ? queries() : keys());
    TORCH_CHECK(get(side, Offsets).sym_size(0) == lists + 1 &&
                    get(side, Blocks).sym_size(0) == entries() &&
                    get(side, Patterns).sym_size(0) == entries() &&
                    bits().sym_size(0) == tensors[kFacts].sym_size(0) && fact(5) == 0,
                check.op(), ": the sizes of the plan's tensors disagree", kAdvice);
  }
}

kernels::attention::Plan MaskPlan::for_kernel(int64_t call_queries) const {
  const auto lists = [&](Side side) {
    return kernels::attention::BlockLists{get(side, Offsets).const_data_ptr<int64_t>(),
                                          get(side, Blocks).const_data_ptr<int32_t>(),
                                          get(side, Patterns).const_data_ptr<int32_t>()};
  };
  return {.by_query = lists(ByQuery),
          .by_key = lists(ByKey),
          .bits = static_cast<const uint64_t*>(bits().const_data_ptr()),
          .entries = entries().expect_int(),
          .batch = batch().expect_int(),
          .heads = heads().expect_int(),
          .query_blocks = blocks_in(queries()).expect_int(),
          .repeats = repeats(call_queries).expect_int()};
}

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def("mask_plan(Tensor mask) -> Tensor[]");
  m.def(
      "window_plan(int q_len, int k_len, int? left, int? right, Device? device=None) -> Tensor[]");
  m.impl("mask_plan", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(mask_plan));
  m.impl("window_plan", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(window_plan));
}

}  // namespace hearth::detail
