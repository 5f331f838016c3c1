#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <vector>

namespace hearth::data::detail {

template <class T>
at::Tensor to_tensor(const std::vector<T>& values) {
  at::Tensor tensor =
      at::empty({static_cast<int64_t>(values.size())}, c10::CppTypeToScalarType<T>::value);
  std::ranges::copy(values, tensor.mutable_data_ptr<T>());
  return tensor;
}

}  // namespace hearth::data::detail
