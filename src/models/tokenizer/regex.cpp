#include "models/tokenizer/regex.hpp"

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>

#include "models/tokenizer/unicode.hpp"

namespace hearth::detail {
namespace {

/// The Oniguruma of `tokenizers` knows Unicode 16, so a later character is no letter or digit.
constexpr std::string_view kKnownCharacters = R"(\p{Age=16.0})";

/// What both read alike. Others do not agree: \w, \b, \h, \v, (?m), or (?i) before a `|`.
constexpr std::string_view kSameEscapes = "sSrntfuAz";
constexpr std::array<std::string_view, 7> kSameGroups{"(?:",  "(?i:", "(?=", "(?!",
                                                      "(?<=", "(?<!", "(?>"};

bool is_alphanumeric(char c) {
  return (c >= '0' && c <= '9') || (c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z');
}

class Translator {
 public:
  explicit Translator(std::string_view pattern) : rest_(pattern) {}

  std::string run() && {
    while (!rest_.empty()) {
      if (rest_.starts_with('\\')) {
        escape();
      } else if (open_sets_ > 0) {
        inside_set();
      } else {
        outside_set();
      }
    }
    return std::move(result_);
  }

 private:
  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  /// The length of the rest, up to and with its first closing brace.
  [[nodiscard]] size_t through_brace() const { return std::min(rest_.find('}'), rest_.size()) + 1; }

  void refuse_if(bool differs, size_t length) const {
    TORCH_CHECK(!differs, "the syntax ", rest_.substr(0, length),
                " in a regular expression is not supported");
  }

  void property(std::string_view name_in_braces, bool negated) {
    result_ += c10::str(negated ? "[^" : "[", "[\\p", name_in_braces, "&&", kKnownCharacters, ']');
    // Unicode 17 moved this one letter from Ll to Lo.
    if (name_in_braces == "{Ll}") result_ += R"(\u0295)";
    if (name_in_braces == "{Lo}") result_ += R"(--[\u0295])";
    result_ += ']';
  }

  void escape() {
    const char letter = rest_.size() > 1 ? rest_[1] : '\\';
    if (letter == 'p' || letter == 'P') {
      refuse_if(!rest_.substr(2).starts_with('{'), 3);
      property(take(through_brace()).substr(2), letter == 'P');
    } else if (letter == 'd' || letter == 'D') {
      take(2);
      property("{Nd}", letter == 'D');
    } else if (rest_.starts_with("\\x{")) {
      result_ += take(through_brace());
    } else {
      refuse_if(is_alphanumeric(letter) && kSameEscapes.find(letter) == std::string_view::npos, 2);
      result_ += take(2);
    }
  }

  void inside_set() {
    refuse_if(rest_.starts_with("[:") || rest_.starts_with("--"), 2);
    open_sets_ += static_cast<int>(rest_[0] == '[') - static_cast<int>(rest_[0] == ']');
    result_ += take(1);
  }

  void outside_set() {
    const auto comes_next = [&](std::string_view text) { return rest_.starts_with(text); };
    refuse_if(comes_next("(?") && std::ranges::none_of(kSameGroups, comes_next), 4);
    // Oniguruma repeats x{1,3}+ where ICU makes it possessive, and only ICU reads [:L:] as a class.
    refuse_if(comes_next("}+") || comes_next("[:"), 2);
    open_sets_ += static_cast<int>(rest_[0] == '[');
    result_ += take(1);
  }

  std::string_view rest_;
  std::string result_;
  int open_sets_ = 0;
};

Regex compile(const std::string& pattern, uint32_t flags) {
  UErrorCode status = U_ZERO_ERROR;
  Regex regex(icu::RegexPattern::compile(to_utf16(pattern), flags, status));
  TORCH_CHECK(U_SUCCESS(status), "ICU refuses a regular expression with ", u_errorName(status));
  return regex;
}

}  // namespace

Regex compile_oniguruma(const std::string& pattern) {
  return compile(Translator(pattern).run(), UREGEX_MULTILINE | UREGEX_UNIX_LINES);
}

Regex compile_literal(const std::string& text) { return compile(text, UREGEX_LITERAL); }

Regex compile_icu(const std::string& pattern) { return compile(pattern, 0); }

}  // namespace hearth::detail
