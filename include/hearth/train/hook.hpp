#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

namespace hearth {

/// Keeps a function hooked in for as long as it, or a copy of it, lives.
class [[nodiscard]] Hook {
 public:
  Hook() = default;
  explicit Hook(std::shared_ptr<const void> function) : function_(std::move(function)) {}

  void remove() { function_.reset(); }

 private:
  std::shared_ptr<const void> function_;
};

namespace detail {

template <class Argument>
class Hooks {
 public:
  using Function = std::function<void(const Argument&)>;

  Hook add(Function function) {
    std::erase_if(functions_, [](const auto& other) { return other.expired(); });
    const auto owned = std::make_shared<const Function>(std::move(function));
    functions_.push_back(owned);
    return Hook(owned);
  }

  [[nodiscard]] bool empty() const {
    return std::ranges::all_of(functions_, [](const auto& function) { return function.expired(); });
  }

  /// In the order of adding. A hook may add and remove hooks.
  void operator()(const Argument& argument) const {
    for (const auto& function : std::vector(functions_)) {
      if (const auto live = function.lock()) (*live)(argument);
    }
  }

 private:
  std::vector<std::weak_ptr<const Function>> functions_;
};

}  // namespace detail
}  // namespace hearth
