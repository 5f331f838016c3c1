// Finds the tensors inside arguments and results.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <ranges>
#include <tuple>
#include <vector>

namespace hearth::detail {

/// Calls `visit` on each defined tensor in `value`, looking into optionals, ranges and tuples.
template <class T, class F>
void for_each_tensor(T& value, const F& visit) {
  if constexpr (std::same_as<std::remove_const_t<T>, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) for_each_tensor(*value, visit);
  } else if constexpr (std::ranges::range<T>) {
    if constexpr (!std::is_scalar_v<std::ranges::range_value_t<T>>) {
      for (auto&& item : value) for_each_tensor(item, visit);
    }
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](auto&... items) { (for_each_tensor(items, visit), ...); }, value);
  }
}

template <class... T>
std::vector<at::Tensor> tensors_in(const T&... values) {
  std::vector<at::Tensor> found;
  (for_each_tensor(values, [&](const at::Tensor& tensor) { found.push_back(tensor); }), ...);
  return found;
}

}  // namespace hearth::detail
