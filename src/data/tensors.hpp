#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <vector>

namespace hearth::data::detail {

/// A view, which must not outlive the values.
template <class T>
at::Tensor view_of(std::vector<T>& values) {
  return at::from_blob(values.data(), {std::ssize(values)}, c10::CppTypeToScalarType<T>::value);
}

/// Frees the values.
template <class T>
at::Tensor to_tensor(std::vector<T> values) {
  return view_of(values).clone();
}

/// One member of each item, as a tensor of `dtype`.
template <class Item, class T>
at::Tensor member_tensor(std::vector<Item>& items, T Item::* member,
                         at::ScalarType dtype = c10::CppTypeToScalarType<T>::value) {
  static_assert(sizeof(Item) % sizeof(T) == 0);
  if (items.empty()) return at::empty({0}, dtype);
  return at::from_blob(&(items[0].*member), {std::ssize(items)}, {sizeof(Item) / sizeof(T)},
                       c10::CppTypeToScalarType<T>::value)
      .to(dtype, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

/// Collects values in a narrower type than they come in. Room that is not used yet is never
/// touched, so it takes no memory.
class GrowingTensor {
 public:
  explicit GrowingTensor(at::ScalarType dtype) : room_(at::empty({0}, dtype)) {}

  /// Takes the values, and leaves `block` empty. All become `dtype`, which may widen over time.
  template <class T>
  void append(std::vector<T>& block, at::ScalarType dtype) {
    const int64_t size = size_ + std::ssize(block);
    if (size > room_.numel() || dtype != room_.scalar_type()) {
      const at::Tensor larger = at::empty({2 * size}, dtype);
      larger.slice(0, 0, size_).copy_(values());
      room_ = larger;
    }
    room_.slice(0, size_, size).copy_(view_of(block));
    size_ = size;
    block.clear();
  }

  [[nodiscard]] at::Tensor values() const { return room_.slice(0, 0, size_); }

 private:
  at::Tensor room_;
  int64_t size_ = 0;
};

}  // namespace hearth::data::detail
