// The normalizer, pre-tokenizer, post-processor and decoder of a tokenizer.json.
#pragma once

#include <vector>

#include "io/json.hpp"

namespace hearth::detail {

/// The field, or null if the object lacks it.
inline const Json& field_or_null(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

/// A component's steps in order: none for null, and for a Sequence those under `list_key`.
inline std::vector<Json> steps_of(const Json& component, const char* list_key) {
  if (component.is_null()) return {};
  if (component.at("type") != "Sequence") return std::vector<Json>(1, component);
  std::vector<Json> steps;
  for (const Json& part : component.at(list_key)) {
    for (Json& step : steps_of(part, list_key)) steps.push_back(std::move(step));
  }
  return steps;
}

/// Throws, naming the role and the kind, unless it is supported.
inline void check_supported(bool supported, const char* role, const Json& kind) {
  TORCH_CHECK(supported, "the ", role, ' ', kind.dump(),
              " is not supported; Hearth reads byte-level BPE tokenizers");
}

}  // namespace hearth::detail
