// A tokenizer.json's regular expressions are written for Oniguruma, and run here on ICU.
#pragma once

#include <unicode/regex.h>

#include <memory>
#include <string>

namespace hearth::detail {

using Regex = std::unique_ptr<const icu::RegexPattern>;

/// Throws for syntax that means something else to ICU.
Regex compile_oniguruma(const std::string& pattern);

/// Matches exactly this text.
Regex compile_literal(const std::string& text);

/// Takes ICU's own syntax.
Regex compile_icu(const std::string& pattern);

}  // namespace hearth::detail
