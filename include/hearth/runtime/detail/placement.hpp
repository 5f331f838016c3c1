// Moves models and nested data to a device.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <concepts>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>

namespace torch::nn {
class Module;
}

namespace hearth::detail {

struct HEARTH_API Placement {
  c10::Device device;
  bool channels_last = false;
  bool pin_only = false;  ///< Leaves data on the host, ready for an asynchronous copy.

  void place_model(torch::nn::Module& model) const;
  [[nodiscard]] at::Tensor place_tensor(const at::Tensor& tensor) const;

  /// Replaces every tensor and graph inside `value`.
  template <class T>
  void place(T& value) const {
    if constexpr (std::same_as<T, at::Tensor>) {
      value = place_tensor(value);
    } else if constexpr (requires {
                           { value.to(device) } -> std::convertible_to<T>;
                         }) {
      if (!pin_only) value = value.to(device);
    } else if constexpr (std::is_const_v<T> || std::is_scalar_v<T> ||
                         std::same_as<T, std::string>) {
      // A map's key, a number or text.
    } else if constexpr (requires { value.has_value(), *value; }) {
      if (value.has_value()) place(*value);
    } else if constexpr (std::ranges::range<T>) {
      if constexpr (!std::is_scalar_v<std::ranges::range_value_t<T>>) {
        for (auto& item : value) place(item);
      }
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      std::apply([this](auto&... items) { (this->place(items), ...); }, value);
    } else if constexpr (requires { value.key(), value.value(); }) {  // torch::OrderedDict's items
      place(value.value());
    } else {
      static_assert(
          requires {
            typename T::DataType;
            value.data;
          }, "prepare_data does not know this type; give it a method T to(c10::Device) const");
      place(value.data);  // torch::data::Example
      if constexpr (requires { value.target; }) place(value.target);
    }
  }
};

}  // namespace hearth::detail
