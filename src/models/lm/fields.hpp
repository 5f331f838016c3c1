// Typed access to the fields of a config file.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "io/json.hpp"

namespace hearth::detail {

/// A JSON object whose errors name the file, the field and its value. A null field counts as absent
/// for all but `has`.
class ConfigFields {
 public:
  /// `place` comes before a field's name in errors.
  ConfigFields(Json object, std::string place)
      : object_(std::move(object)), place_(std::move(place)) {}

  [[nodiscard]] const Json& object() const { return object_; }
  [[nodiscard]] bool has(const std::string& name) const { return object_.contains(name); }

  [[nodiscard]] const Json& get(const std::string& name) const {
    static const Json null;
    const auto found = object_.find(name);
    return found == object_.end() ? null : *found;
  }

  /// Whether it holds more than null, false, [] or {}.
  [[nodiscard]] bool is_set(const std::string& name) const {
    return !get(name).empty() && get(name) != false;
  }

  void require(bool holds, const std::string& name, const std::string& otherwise) const {
    if (holds) return;
    constexpr size_t kLongest = 80;
    std::string value = has(name) ? get(name).dump(-1, ' ', /*ensure_ascii=*/true) : "missing";
    if (value.size() > kLongest) value = value.substr(0, kLongest) + "...";
    TORCH_CHECK(false, place_, name, " is ", value, "; ", otherwise);
  }

  void refuse_if_set(const std::string& name) const {
    require(!is_set(name), name, "Hearth does not implement this");
  }

  [[nodiscard]] static bool is_integer_in(const Json& value, int64_t least, int64_t most) {
    return value.is_number_integer() && value.get<double>() >= static_cast<double>(least) &&
           value.get<double>() <= static_cast<double>(most);
  }

  [[nodiscard]] std::optional<int64_t> integer(const std::string& name, int64_t least = 1,
                                               int64_t most = INT32_MAX) const {
    if (get(name).is_null()) return std::nullopt;
    require(is_integer_in(get(name), least, most), name,
            c10::str("expected an integer from ", least, " to ", most));
    return get(name).get<int64_t>();
  }

  [[nodiscard]] std::optional<double> positive(const std::string& name) const {
    if (get(name).is_null()) return std::nullopt;
    require(get(name).is_number() && get(name) > 0, name, "expected a positive number");
    return get(name).get<double>();
  }

  /// 0 if absent.
  [[nodiscard]] double probability(const std::string& name) const {
    if (get(name).is_null()) return 0;
    require(get(name).is_number() && get(name) >= 0 && get(name) < 1, name,
            "expected 0 or more, and less than 1");
    return get(name).get<double>();
  }

  /// False if absent.
  [[nodiscard]] bool flag(const std::string& name) const {
    require(get(name).is_null() || get(name).is_boolean(), name, "expected true or false");
    return get(name) == true;
  }

  /// The fields of a field, and none if it is absent.
  [[nodiscard]] ConfigFields inner(const std::string& name) const {
    require(get(name).is_null() || get(name).is_object(), name, "expected an object");
    return {get(name).is_null() ? Json::object() : get(name), place_ + name + "."};
  }

 private:
  Json object_;
  std::string place_;
};

}  // namespace hearth::detail
