#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

namespace hearth {

/// Keeps a function hooked in for as long as it, or a copy of it, lives.
class [[nodiscard]] Hook {
 public:
  /// Holds no function, until another hook is assigned to it.
  Hook() = default;
  /// Shares in owning `function`. Hooks come from calls such as `TrainStep::on_step`, which use
  /// this.
  explicit Hook(std::shared_ptr<const void> function) : function_(std::move(function)) {}

  /// Lets go of the function, which is no longer called unless a copy of this hook holds it.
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
