#include "models/dataset/json_lines.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <filesystem>

#include "data/reading.hpp"
#include "io/json.hpp"

namespace hearth::detail {
namespace {

constexpr std::string_view kJsonSpace = " \t\r\n";

std::string_view after_space(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kJsonSpace), text.size()));
}

/// Single quotes count, so that a printed Python dict is reported and not taken for prose.
bool opens_object(std::string_view text) {
  text = after_space(text);
  if (!text.starts_with('{')) return false;
  text = after_space(text.substr(1));
  return text.starts_with('"') || text.starts_with('\'');
}

bool opens_array_of_objects(std::string_view text) {
  text = after_space(text);
  return text.starts_with('[') && opens_object(text.substr(1));
}

/// Calls `take(line, number)` for the lines that are not blank.
template <class F>
void for_each_filled_line(std::string_view text, const F& take) {
  for (int64_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (!after_space(line).empty()) take(line, number);
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
}

/// Removes the key from the object.
std::string take_string(Json& object, const char* key, const std::string& place) {
  const auto value = object.find(key);
  TORCH_CHECK(value != object.end(), place, " has no \"", key, '"');
  TORCH_CHECK(value->is_string(), place, ": \"", key, "\" is of the type ", value->type_name(),
              "; expected a string");
  auto text = value->get<std::string>();
  object.erase(value);
  return text;
}

std::string keys_of(const Json& object) {
  Json keys = Json::array();
  for (const auto& item : object.items()) keys.push_back(item.key());
  return keys.dump();
}

}  // namespace

bool looks_like_json(std::string_view text, const std::string& name) {
  const std::string extension = data::detail::extension_of(name);
  if (extension == "json" || extension == "jsonl" || extension == "ndjson") return true;
  TORCH_CHECK(extension != "csv" && extension != "tsv", name,
              ": this is a table; convert it to JSON Lines, or set the format to plain text");
  if (opens_object(text) || opens_array_of_objects(text)) return true;
  int64_t lines = 0;
  int64_t objects = 0;
  for_each_filled_line(text, [&](std::string_view line, int64_t /*number*/) {
    ++lines;
    if (opens_object(line)) ++objects;
  });
  return objects > lines / 2;
}

std::set<std::string> read_examples(std::string_view text, const std::string& name,
                                    const std::function<void(const TextExample&)>& take) {
  TORCH_CHECK(!opens_array_of_objects(text), name,
              ": this is one JSON array; expected an object on each line, as jq -c '.[]' writes");
  std::set<std::string> ignored;
  for_each_filled_line(text, [&](std::string_view line, int64_t number) {
    const std::string place = c10::str(name, ": line ", number);
    TORCH_CHECK(after_space(line) != "{", place,
                " opens an object of several lines; expected one on each line, as jq -c . writes");
    Json object = parse_json_object(line, place);
    TextExample example;
    example.line = number;
    // A table's export has every column on every line.
    for (const char* key : {"prompt", "completion"}) {
      if (object.contains("text") && object.value(key, Json()).is_null()) object.erase(key);
    }
    if (object.contains("prompt") || object.contains("completion")) {
      example.prompt = take_string(object, "prompt", place);
      example.completion = take_string(object, "completion", place);
    } else {
      TORCH_CHECK(object.contains("text"), place, " has the keys ", keys_of(object),
                  R"(; expected "prompt" and "completion", or "text")");
      example.completion = take_string(object, "text", place);
    }
    for (const auto& item : object.items()) ignored.insert(item.key());
    take(example);
  });
  return ignored;
}

}  // namespace hearth::detail
