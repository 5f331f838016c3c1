#include "data/numbers.hpp"

#include <fast_float/fast_float.h>
#include <unicode/uchar.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>
#include <vector>

namespace hearth::data::detail {
namespace {

using Tokens = std::initializer_list<std::string_view>;

bool take_front(std::string_view& text, Tokens tokens) {
  for (const std::string_view token : tokens) {
    if (!text.starts_with(token)) continue;
    text.remove_prefix(token.size());
    return true;
  }
  return false;
}

bool take_back(std::string_view& text, Tokens tokens) {
  for (const std::string_view token : tokens) {
    if (!text.ends_with(token)) continue;
    text.remove_suffix(token.size());
    return true;
  }
  return false;
}

/// The bytes of the currency sign at one end of the text, or 0.
size_t currency_bytes(std::string_view text, bool at_front) {
  if (text.empty() || is_digit(at_front ? text.front() : text.back())) return 0;
  const size_t near = std::min<size_t>(text.size(), U8_MAX_LENGTH);
  const auto wide =
      icu::UnicodeString::fromUTF8(text.substr(at_front ? 0 : text.size() - near, near));
  const UChar32 sign = wide.char32At(at_front ? 0 : wide.length() - 1);
  return u_charType(sign) == U_CURRENCY_SYMBOL ? U8_LENGTH(sign) : 0;
}

/// Strips signs, brackets and currency from both ends. Returns how many of them meant minus.
int strip_ornaments(std::string_view& text) {
  int minuses = 0;
  const Tokens neutral{" ", "\u00a0", "\u202f"};
  while (true) {
    if (text.starts_with('(') && text.ends_with(')')) {
      text = text.substr(1, text.size() - 2);
      ++minuses;
    } else if (take_front(text, {"-", "\u2212"}) || take_back(text, {"-"})) {
      ++minuses;
    } else if (const size_t front = currency_bytes(text, /*at_front=*/true)) {
      text.remove_prefix(front);
    } else if (const size_t back = currency_bytes(text, /*at_front=*/false)) {
      text.remove_suffix(back);
    } else if (!take_front(text, neutral) && !take_back(text, neutral) &&
               !take_front(text, {"+"})) {
      return minuses;
    }
  }
}

}  // namespace

template <>
std::optional<double> plain_number<double>(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const char* end = std::to_address(text.end());
  const auto [stop, error] = fast_float::from_chars(std::to_address(text.begin()), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

std::optional<double> written_number(std::string_view text, DecimalMark mark) {
  const bool comma = mark == DecimalMark::Comma;
  if (!has_digit(text)) return std::nullopt;
  if (!comma || text.find('.') == std::string_view::npos) {
    if (const auto value = plain_number<double>(text); value && std::isfinite(*value)) return value;
  }
  const int minuses = strip_ornaments(text);
  std::string plain;
  const auto take_digits = [&] {
    size_t count = 0;
    while (count < text.size() && is_digit(text[count])) ++count;
    plain += text.substr(0, count);
    text.remove_prefix(count);
    return count;
  };
  const size_t leading = take_digits();
  std::vector<size_t> groups;  // the number of digits in each
  while (take_front(text, {comma ? "." : ",", " ", "'", "\u2019", "\u00a0", "\u202f"}))
    groups.push_back(take_digits());
  if (!groups.empty()) {
    const size_t size = groups[0];  // In India, all but the last group have two digits.
    const bool regular =
        (size == 2 || size == 3) && groups.back() == 3 &&
        std::count(groups.begin(), groups.end() - 1, size) + 1 == std::ssize(groups);
    if (!regular || leading == 0 || leading > size || plain[0] == '0') return std::nullopt;
  }
  if (take_front(text, {comma ? "," : "."})) plain += '.';
  take_digits();
  if (!text.empty() && text[0] != 'e' && text[0] != 'E') return std::nullopt;
  const auto value = plain_number<double>(plain += text);
  if (!value || !std::isfinite(*value) || minuses > 1) return std::nullopt;
  return minuses == 1 ? -*value : *value;
}

}  // namespace hearth::data::detail
