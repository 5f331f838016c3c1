#include "ops/attention/plan.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <bit>

#include "ops/cached.hpp"

namespace hearth::detail {

void check_lengths(const MaskRule& rule, int64_t queries, int64_t keys) {
  TORCH_CHECK(std::min(queries, keys) >= 0 &&
                  std::max(queries, keys) <= std::numeric_limits<int32_t>::max(),
              "AttentionMask: the lengths are ", queries, " and ", keys,
              "; expected 0 to 2^31 - 1");
  rule.check(queries, keys);
}

std::vector<Tensor> plan_mask(const MaskRule& rule, int64_t queries, int64_t keys,
                              c10::Device device) {
  check_lengths(rule, queries, keys);
  device = with_index(device);
  if (is_gpu(device) && fits_device_planner(rule, queries, keys) && runs_on_device(rule, device))
    return plan_on_device(rule, queries, keys, device);
  TORCH_CHECK(!is_capturing(device),
              "AttentionMask: the host must plan this mask, which it cannot do during a graph "
              "capture; make the mask before the capture, and run a step with it");
  return plan_on_host(rule, queries, keys, device, /*packs=*/device.is_cpu() && !is_gpu(device));
}

c10::Device with_index(c10::Device device) {
  if (!has_streams(device) || device.has_index()) return device;
  return at::empty({0}, at::device(device)).device();
}

void MaskPlan::append_facts(std::vector<Tensor>& plan, const MaskRule& rule, int64_t queries,
                            int64_t keys, const std::optional<Band>& band) {
  std::array<int64_t, kFactCount> sizes{0, rule.batch, rule.heads, queries, keys};
  sizes[BitWords] = plan[kBits].size(0);
  sizes[PackedWords] = plan[kPacked].size(0);
  if (band) {  // Shifted to be positive; see `Fact`.
    sizes[Low] = band->low + queries + 1;
    sizes[High] = band->high + queries + 1;
  }
  // Contiguous strides would overflow.
  plan.push_back(
      at::empty_strided(sizes, std::array<int64_t, kFactCount>{}, plan[kBits].options()));
}

std::vector<int64_t> MaskPlan::data_dependent_sizes(at::TensorList plan) {
  const Tensor& facts = plan[kFacts];
  return {plan[Blocks].size(0), facts.size(BitWords), facts.size(Low), facts.size(High),
          facts.size(PackedWords)};
}

std::vector<Tensor> MaskPlan::empty(const Tensor& like, c10::SymIntArrayRef mask_sizes,
                                    c10::SymIntArrayRef data_dependent) {
  const c10::SymInt& entries = data_dependent[0];
  std::array<c10::SymInt, kFactCount> facts{};
  std::ranges::copy(mask_sizes, facts.begin() + Batch);
  facts[BitWords] = data_dependent[1];
  facts[Low] = data_dependent[2];
  facts[High] = data_dependent[3];
  facts[PackedWords] = data_dependent[4];
  const auto array = [&](const c10::SymInt& size, at::ScalarType type) {
    return like.new_empty_symint({size}, type);
  };
  std::vector<Tensor> plan;
  for (const Fact length : {Queries, Keys}) {
    const c10::SymInt lists = facts[Batch] * facts[Heads] * blocks_in(facts[length]);
    plan.insert(plan.end(),
                {array(lists + 1, at::kLong), array(entries, at::kInt), array(entries, at::kInt)});
  }
  for (const Fact words : {BitWords, PackedWords}) plan.push_back(array(facts[words], at::kLong));
  plan.push_back(
      like.new_empty_strided_symint(facts, std::array<c10::SymInt, kFactCount>{}, at::kLong));
  return plan;
}

std::optional<Band> MaskPlan::band(int64_t call_queries) const {
  const int64_t planned = queries().expect_int();
  const int64_t columns = keys().expect_int();
  if (fact(Low) == 0) return std::nullopt;
  const Band stored{fact(Low).expect_int() - planned - 1, fact(High).expect_int() - planned - 1};
  if (planned == call_queries) return stored;
  // One row that all queries share is a band only if it keeps everything.
  if (stored.low > 0 || stored.high < columns - 1) return std::nullopt;
  return Band{-call_queries, columns};
}

MaskPlan host_plan_of(at::TensorList tensors) {
  return {{"AttentionMask", "the mask", at::empty({0}, at::kFloat)}, tensors};
}

Tensor array_of_plan(at::TensorList tensors, MaskPlan::Side side) {
  const MaskPlan plan = host_plan_of(tensors);
  int64_t rows = plan.queries().expect_int();
  int64_t columns = plan.keys().expect_int();
  if (side == MaskPlan::ByKey) std::swap(rows, columns);
  Tensor array =
      at::empty({plan.batch().expect_int(), plan.heads().expect_int(), rows, columns}, at::kBool)
          .zero_();
  bool* data = array.mutable_data_ptr<bool>();
  for_each_row(plan, side, [&](int64_t plane, int64_t row, int64_t first, uint64_t bits) {
    for (; bits != 0; bits &= bits - 1)
      data[(plane * rows + row) * columns + first + std::countr_zero(bits)] = true;
  });
  return array;
}

MaskPlan::MaskPlan(const ArgumentCheck& check, at::TensorList tensors) : tensors_(tensors) {
  constexpr const char* kAdvice = "; pass the result of mask_plan or window_plan unchanged";
  TORCH_CHECK(tensors.size() == kFacts + 1, check.op(), ": the plan has ", tensors.size(),
              " tensors, not ", kFacts + 1, kAdvice);
  for (size_t i = 0; i <= kFacts; ++i) {
    check.placed("the plan", tensors[i]);
    const at::ScalarType type = i >= kBits || i % kArrays == Offsets ? at::kLong : at::kInt;
    TORCH_CHECK(tensors[i].scalar_type() == type &&
                    tensors[i].dim() == (i == kFacts ? kFactCount : 1) &&
                    (!holds_data(tensors[i]) || tensors[i].is_contiguous()),
                check.op(), ": tensor ", i, " of the plan has the wrong type or layout", kAdvice);
  }
  for (const Side side : {ByQuery, ByKey}) {
    const c10::SymInt lists = batch() * heads() * blocks_in(side == ByQuery ? queries() : keys());
    TORCH_CHECK(
        get(side, Offsets).sym_size(0) == lists + 1 && get(side, Blocks).sym_size(0) == entries() &&
            get(side, Patterns).sym_size(0) == entries() && bits().sym_size(0) == fact(BitWords) &&
            packed().sym_size(0) == fact(PackedWords) && fact(Zero) == 0,
        check.op(), ": the sizes of the plan's tensors disagree", kAdvice);
  }
}

std::vector<Tensor> MaskPlan::without_spare_entries() const {
  const int64_t used = *read_on_host(get(ByQuery, Offsets).select(0, -1)).const_data_ptr<int64_t>();
  std::vector<Tensor> tensors = tensors_.vec();
  for (size_t i = 0; i < kBits; ++i) {
    if (i % kArrays != Offsets) tensors[i] = tensors[i].narrow(0, 0, used);
  }
  return tensors;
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

}  // namespace hearth::detail
