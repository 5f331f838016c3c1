// JSON from files that may be damaged.
#pragma once

#include <c10/util/Exception.h>
#include <nlohmann/json.hpp>

#include <algorithm>

namespace hearth::detail {

using Json = nlohmann::json;

/// Whether brackets outside strings nest deeper than `limit`. Each level costs the parser far more
/// memory than its one byte.
inline bool nests_deeper(std::string_view text, int limit) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quoted && c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    if (depth > limit) return true;
  }
  return false;
}

/// Such as "line 3: unexpected '}'; expected string literal". It quotes none of the text.
inline std::string place_and_cause(const Json::parse_error& error, std::string_view text) {
  const std::string_view message = error.what();
  const std::string_view unquoted = message.substr(0, message.find("; last read"));
  const size_t dash = unquoted.find(" - ");
  const std::string_view cause =
      dash == std::string_view::npos ? unquoted : unquoted.substr(dash + 3);
  const auto line = std::ranges::count(text.substr(0, error.byte - 1), '\n') + 1;
  return line > 1 ? c10::str("line ", line, ": ", cause)
                  : c10::str("its byte ", error.byte, ": ", cause);
}

/// `what` begins each error message.
inline Json parse_json_object(std::string_view text, const std::string& what) {
  constexpr int kDeepest = 16;
  TORCH_CHECK(!nests_deeper(text, kDeepest), what, " nests deeper than ", kDeepest, " levels");
  Json object;
  try {
    object = Json::parse(text);
  } catch (const Json::parse_error& error) {
    TORCH_CHECK(false, what, " is not valid JSON at ", place_and_cause(error, text));
  } catch (const Json::exception&) {
    TORCH_CHECK(false, what, " holds a number that is out of range");
  }
  TORCH_CHECK(object.is_object(), what, " is not a JSON object");
  return object;
}

}  // namespace hearth::detail
