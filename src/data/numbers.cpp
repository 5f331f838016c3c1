#include "data/numbers.hpp"

#include <cmath>
#include <initializer_list>
#include <string>

namespace hearth::data::detail {
namespace {

using Tokens = std::initializer_list<std::string_view>;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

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

/// Strips signs, brackets and currency from both ends. Returns how many of them meant minus.
int strip_ornaments(std::string_view& text) {
  int minuses = 0;
  const Tokens neutral{"$", "€", "£", "¥", " ", "\u00a0", "\u202f"};
  while (true) {
    if (text.starts_with('(') && text.ends_with(')')) {
      text = text.substr(1, text.size() - 2);
      ++minuses;
    } else if (take_front(text, {"-", "\u2212"}) || take_back(text, {"-"})) {
      ++minuses;
    } else if (!take_front(text, neutral) && !take_back(text, neutral) &&
               !take_front(text, {"+"})) {
      return minuses;
    }
  }
}

}  // namespace

std::optional<double> written_number(std::string_view text, DecimalMark mark) {
  const int minuses = strip_ornaments(text);
  const bool comma = mark == DecimalMark::Comma;
  std::string plain;
  const auto take_digits = [&] {
    size_t count = 0;
    while (count < text.size() && is_digit(text[count])) ++count;
    plain += text.substr(0, count);
    text.remove_prefix(count);
    return count;
  };
  const size_t leading = take_digits();
  while (take_front(text, {comma ? "." : ",", " ", "'", "\u2019", "\u00a0", "\u202f"})) {
    if (leading == 0 || leading > 3 || plain[0] == '0' || take_digits() != 3) return std::nullopt;
  }
  if (take_front(text, {comma ? "," : "."})) plain += '.';
  take_digits();
  if (!text.empty() && text[0] != 'e' && text[0] != 'E') return std::nullopt;
  const auto value = plain_number<double>(plain += text);
  if (!value || !std::isfinite(*value) || minuses > 1) return std::nullopt;
  return minuses == 1 ? -*value : *value;
}

}  // namespace hearth::data::detail
