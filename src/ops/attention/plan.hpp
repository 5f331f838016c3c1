// A mask's plan: its blocks that are not empty. kernels/attention/params.hpp has the arrays.
#pragma once

#include "attention/params.hpp"
#include "ops/attention/rules.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

/// Throws unless `rule` fits the lengths, and a plan can hold them.
void check_lengths(const MaskRule& rule, int64_t queries, int64_t keys);

/// A GPU without an index is the current one.
c10::Device with_index(c10::Device device);

/// On `device` itself where that is a GPU and the plan's bounds are small, and else on the host.
std::vector<Tensor> plan_mask(const MaskRule& rule, int64_t queries, int64_t keys,
                              c10::Device device);

/// This waits for a GPU only to read those of the rule's tensors that lie on one. Packing
/// takes time, and serves only the CPU kernel.
std::vector<Tensor> plan_on_host(const MaskRule& rule, int64_t queries, int64_t keys,
                                 c10::Device device, bool packs = false);

/// Null unless `device` is a GPU for which this build has kernels.
const kernels::planning::Kernels* device_planner(c10::Device device);
/// Whether `device` has a planner that passed its first-use check, and takes so many rules.
bool runs_on_device(const MaskRule& rule, c10::Device device);
/// Whether the most that the plan could need is a reasonable amount of memory.
bool fits_device_planner(const MaskRule& rule, int64_t queries, int64_t keys);
/// The plan may have spare entries after its last offset, which hold block 0.
std::vector<Tensor> plan_on_device(const MaskRule& rule, int64_t queries, int64_t keys,
                                   c10::Device device);
/// Bool [batch, heads, queries, keys], with 1 for each of the first three that makes no difference.
Tensor array_on_device(const MaskRule& rule, int64_t queries, int64_t keys, c10::Device device);

/// A view of a plan's list of tensors, which gives each its name.
class MaskPlan {
 public:
  enum Side : uint8_t { ByQuery, ByKey };
  enum Array : uint8_t { Offsets, Blocks, Patterns, kArrays };

  /// Checks the count, types, sizes and device, but not the contents.
  MaskPlan(const ArgumentCheck& check, at::TensorList tensors);

  /// Completes a plan that has all its arrays, with the tensor that `kFacts` describes.
  static void append_facts(std::vector<Tensor>& plan, const MaskRule& rule, int64_t queries,
                           int64_t keys, const std::optional<Band>& band);

  /// For `TracedPlanner`: the entries, the words of bits, the band's two ends, and the words of the
  /// packed plan.
  static constexpr int64_t kDataDependentSizes = 5;
  static std::vector<int64_t> data_dependent_sizes(at::TensorList plan);
  /// A plan without values, for a mask of [batch, heads, queries, keys].
  static std::vector<Tensor> empty(const Tensor& like, c10::SymIntArrayRef mask_sizes,
                                   c10::SymIntArrayRef data_dependent);

  [[nodiscard]] const Tensor& get(Side side, Array array) const {
    return tensors_[static_cast<size_t>(side) * kArrays + array];
  }
  [[nodiscard]] const Tensor& bits() const { return tensors_[kBits]; }
  /// From `pack_plan`, and empty if there is none.
  [[nodiscard]] const Tensor& packed() const { return tensors_[kPacked]; }
  [[nodiscard]] c10::SymInt entries() const { return get(ByQuery, Blocks).sym_size(0); }
  [[nodiscard]] c10::SymInt batch() const { return fact(Batch); }
  [[nodiscard]] c10::SymInt heads() const { return fact(Heads); }
  [[nodiscard]] c10::SymInt queries() const { return fact(Queries); }  ///< 1 broadcasts.
  [[nodiscard]] c10::SymInt keys() const { return fact(Keys); }
  /// The band that the mask is known to be, in a call with so many queries.
  [[nodiscard]] std::optional<Band> band(int64_t call_queries) const;

  /// How many blocks of a call's queries share each of the plan's.
  [[nodiscard]] c10::SymInt repeats(const c10::SymInt& call_queries) const {
    return queries() == call_queries ? c10::SymInt(1) : blocks_in(call_queries);
  }

  [[nodiscard]] static c10::SymInt blocks_in(const c10::SymInt& length) {
    return (length + (kernels::attention::kBlock - 1)) / kernels::attention::kBlock;
  }

  /// The same plan without the spare entries that a GPU may leave. It waits for the device.
  [[nodiscard]] std::vector<Tensor> without_spare_entries() const;

  [[nodiscard]] kernels::attention::Plan for_kernel(int64_t call_queries) const;

 private:
  static constexpr size_t kBits = size_t{2} * kArrays;
  static constexpr size_t kPacked = kBits + 1;
  /// The last tensor has no elements. Its sizes carry the plan's integers, the facts, since an op
  /// takes a plan as a list of tensors, and the host can read sizes without waiting for a device.
  static constexpr size_t kFacts = kPacked + 1;

  /// The dimensions of that tensor. `Zero` keeps it empty. Sizes cannot be negative, so a band's
  /// `Low` and `High` are stored plus `queries() + 1`, and 0 means that there is no band.
  enum Fact : uint8_t {
    Zero,
    Batch,
    Heads,
    Queries,
    Keys,
    Low,
    High,
    BitWords,
    PackedWords,
    kFactCount
  };

  [[nodiscard]] c10::SymInt fact(Fact index) const { return tensors_[kFacts].sym_size(index); }

  at::TensorList tensors_;
};

/// Calls `visit(plane, row, first column, bits)` for each row of each listed block of a plan on the
/// host. On the side `ByKey`, rows are keys and columns are queries.
template <class F>
void for_each_row(const MaskPlan& mask, MaskPlan::Side side, const F& visit) {
  constexpr int64_t kSide = kernels::attention::kBlock;
  const bool by_query = side == MaskPlan::ByQuery;
  const int64_t rows = (by_query ? mask.queries() : mask.keys()).expect_int();
  const int64_t columns = (by_query ? mask.keys() : mask.queries()).expect_int();
  const kernels::attention::Plan plan = mask.for_kernel(1);
  const kernels::attention::BlockLists& lists = by_query ? plan.by_query : plan.by_key;
  const int64_t lists_per_plane = kernels::ceil_div(rows, kSide);
  for (int64_t list = 0; list < plan.batch * plan.heads * lists_per_plane; ++list) {
    const int64_t first_row = list % lists_per_plane * kSide;
    for (int64_t entry = lists.offsets[list]; entry < lists.offsets[list + 1]; ++entry) {
      const int64_t first_column = lists.blocks[entry] * kSide;
      const int64_t pattern = lists.patterns[entry];
      const uint64_t inside = bit_span(0, columns - first_column - 1);
      for (int64_t i = 0; i < kSide && first_row + i < rows; ++i) {
        visit(
            list / lists_per_plane, first_row + i, first_column,
            pattern == kernels::attention::kFull
                ? inside
                : inside &
                      plan.bits[(kernels::attention::kPatternSides * pattern + side) * kSide + i]);
      }
    }
  }
}

/// The `MaskPlan` of tensors that are on the CPU.
MaskPlan host_plan_of(at::TensorList tensors);

/// What one side of a plan on the host keeps: bool [batch, heads, rows, columns].
Tensor array_of_plan(at::TensorList tensors, MaskPlan::Side side);

}  // namespace hearth::detail
