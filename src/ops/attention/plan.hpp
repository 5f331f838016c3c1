// A mask's plan: its blocks that are not empty. kernels/attention/params.hpp has the arrays.
#pragma once

#include "attention/params.hpp"
#include "ops/attention/rules.hpp"
#include "ops/support.hpp"

namespace hearth::detail {

/// Masks that LibTorch's own attention can take without an array.
enum class MaskKind : uint8_t { General, Dense, CausalTopLeft };

std::vector<Tensor> plan_mask(const MaskRule& rule, int64_t queries, int64_t keys,
                              c10::Device device);

/// Names the tensors of a plan.
class MaskPlan {
 public:
  enum Side : uint8_t { ByQuery, ByKey };
  enum Array : uint8_t { Offsets, Blocks, Patterns, kArrays };

  /// Checks the count, types, sizes and device, but not the contents.
  MaskPlan(const ArgumentCheck& check, at::TensorList tensors);

  [[nodiscard]] const Tensor& get(Side side, Array array) const {
    return tensors_[static_cast<size_t>(side) * kArrays + array];
  }
  [[nodiscard]] const Tensor& bits() const { return tensors_[kBits]; }
  [[nodiscard]] c10::SymInt entries() const { return get(ByQuery, Blocks).sym_size(0); }
  [[nodiscard]] c10::SymInt batch() const { return fact(0); }
  [[nodiscard]] c10::SymInt heads() const { return fact(1); }
  [[nodiscard]] c10::SymInt queries() const { return fact(2); }  ///< 1 broadcasts.
  [[nodiscard]] c10::SymInt keys() const { return fact(3); }
  [[nodiscard]] bool is(MaskKind kind) const { return fact(4) == static_cast<int64_t>(kind); }

  /// How many blocks of a call's queries share each of the plan's.
  [[nodiscard]] c10::SymInt repeats(const c10::SymInt& call_queries) const {
    return queries() == call_queries ? c10::SymInt(1) : blocks_in(call_queries);
  }

  [[nodiscard]] static c10::SymInt blocks_in(const c10::SymInt& length) {
    return (length + (kernels::attention::kBlock - 1)) / kernels::attention::kBlock;
  }

  [[nodiscard]] kernels::attention::Plan for_kernel(int64_t call_queries) const;

 private:
  static constexpr size_t kBits = size_t{2} * kArrays;
  /// An empty tensor whose shape holds the size of `bits` and the facts above, so that reading them
  /// never waits on a device.
  static constexpr size_t kFacts = kBits + 1;

  [[nodiscard]] c10::SymInt fact(int index) const { return tensors_[kFacts].sym_size(index + 1); }

  at::TensorList tensors_;
};

}  // namespace hearth::detail
