// The examples in a file of JSON Lines.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace hearth::detail {

struct TextExample {
  int64_t line = 0;
  std::optional<std::string> prompt;  ///< No value for a "text".
  std::string completion;             ///< Or the "text".
};

/// Whether a file's name or its content says JSON, be it valid or not.
bool looks_like_json(std::string_view text, const std::string& name);

/// Calls `take` for each line that is not blank. Returns the keys that it passed over.
std::set<std::string> read_examples(std::string_view text, const std::string& name,
                                    const std::function<void(const TextExample&)>& take);

}  // namespace hearth::detail
