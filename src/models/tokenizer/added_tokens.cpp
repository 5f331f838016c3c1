#include "models/tokenizer/added_tokens.hpp"

#include <unicode/uchar.h>
#include <unicode/utf8.h>

#include "models/tokenizer/unicode.hpp"

namespace hearth::detail {
namespace {

/// The \w of Unicode's standard for regular expressions.
bool is_word_character(UChar32 c) {
  constexpr int kUnicodeOfTokenizers = 16;
  UVersionInfo age;
  u_charAge(c, age);
  if (age[0] > kUnicodeOfTokenizers) return false;
  return u_isUAlphabetic(c) || u_hasBinaryProperty(c, UCHAR_JOIN_CONTROL) ||
         (U_GET_GC_MASK(c) & (U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK)) != 0;
}

bool touches_a_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(last_character(before))) ||
         (!after.empty() && is_word_character(first_character(after)));
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty() && u_isUWhiteSpace(first_character(text)))
    text.remove_prefix(U8_LENGTH(first_character(text)));
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty() && u_isUWhiteSpace(last_character(text)))
    text.remove_suffix(U8_LENGTH(last_character(text)));
  return text;
}

}  // namespace

void AddedTokens::add(const std::string& content, const AddedToken& token) {
  tokens_.insert_or_assign(content, token);
  first_bytes_.set(static_cast<uint8_t>(content.front()));
}

/// The last token that does not sort after the text is its longest prefix, if it is one at all.
/// If it is not, no prefix is longer than what the two have in common.
const AddedTokens::ByContent::value_type* AddedTokens::longest_prefix_of(
    std::string_view text) const {
  while (!text.empty()) {
    auto candidate = tokens_.upper_bound(text);
    if (candidate == tokens_.begin()) break;
    --candidate;
    if (text.starts_with(candidate->first)) return &*candidate;
    text = text.substr(0, std::ranges::mismatch(text, candidate->first).in1 - text.begin());
  }
  return nullptr;
}

void AddedTokens::split(std::string_view text, std::vector<int64_t>& ids,
                        const std::function<void(std::string_view)>& between) const {
  size_t done = 0;
  for (size_t position = 0; position < text.size();) {
    const bool may_begin = first_bytes_[static_cast<uint8_t>(text[position])];
    const auto* match = may_begin ? longest_prefix_of(text.substr(position)) : nullptr;
    if (match == nullptr) {
      ++position;
      continue;
    }
    const auto& [content, token] = *match;
    const size_t start = position;
    position += content.size();
    const std::string_view after = text.substr(position);
    if (token.single_word && touches_a_word(text.substr(0, start), after)) continue;

    // A token of white space can lie in what the last one swallowed, and then starts before `done`.
    const size_t end = token.rstrip ? text.size() - without_leading_space(after).size() : position;
    if (token.lstrip && end <= done) continue;
    std::string_view gap = text.substr(done, start - std::min(done, start));
    if (token.lstrip) gap = without_trailing_space(gap);
    if (!gap.empty()) between(gap);
    ids.push_back(token.id);
    done = end;
  }
  if (done < text.size()) between(text.substr(done));
}

}  // namespace hearth::detail
