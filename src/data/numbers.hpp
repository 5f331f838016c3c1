// Numbers as programs write them, and as people and spreadsheets do.
#pragma once

#include <hearth/data/text_options.hpp>

#include <algorithm>
#include <charconv>
#include <memory>
#include <optional>
#include <string_view>

namespace hearth::data::detail {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

inline bool has_digit(std::string_view text) { return std::ranges::any_of(text, is_digit); }

/// The number that is the whole of `text`, in C's notation.
template <class T>
std::optional<T> plain_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  T value{};
  const char* end = std::to_address(text.end());
  const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

template <>
std::optional<double> plain_number<double>(std::string_view text);

/// A finite number with `mark` (Point or Comma) before its decimals. It may have thousands in
/// groups, a currency sign, and a minus before or after it or brackets around it.
std::optional<double> written_number(std::string_view text, DecimalMark mark);

/// With either mark.
inline bool is_number(std::string_view text) {
  return written_number(text, DecimalMark::Point) || written_number(text, DecimalMark::Comma);
}

}  // namespace hearth::data::detail
