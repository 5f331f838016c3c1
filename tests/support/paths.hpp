// Runs one test on every way that an op can be computed here.
#pragma once

#include <hearth/ops/path.hpp>

#include <functional>
#include <memory>

#include "emulator/machine.hpp"
#include "support/common.hpp"

namespace hearth::testing {

struct Route {
  std::string name;
  Path path;
  std::string detail;  ///< What `last_path` must report.
  c10::Device device = at::kCPU;
  /// Prepares the route, and undoes that when the result is dropped.
  std::function<std::shared_ptr<void>()> enter = [] { return nullptr; };
};

inline std::ostream& operator<<(std::ostream& out, const Route& route) { return out << route.name; }

/// Each emulated card in both orders, and HEARTH_TEST_DEVICE if that is a GPU.
std::vector<Route> gpu_routes();
/// Each instruction set of this CPU.
std::vector<Route> cpu_routes();
/// Both of those, and the composite path.
std::vector<Route> all_routes();

/// Watches what this thread's calls of Hearth's ops launch on the emulator, in a scope.
class LaunchWatch {
 public:
  LaunchWatch();
  ~LaunchWatch();
  LaunchWatch(const LaunchWatch&) = delete;
  LaunchWatch& operator=(const LaunchWatch&) = delete;

  /// Whether the latest op launched a kernel, or had an empty operand and so needed none. Its
  /// first-use check and its backward don't count, and a call answers only one such question.
  static bool take_proof();

 private:
  uint64_t callback_;
};

class OnEveryPath : public ::testing::TestWithParam<Route> {
 protected:
  OnEveryPath() { at::manual_seed(0); }

  static c10::Device device() { return GetParam().device; }
  static bool takes(at::ScalarType dtype) {
    return dtype != at::kDouble || GetParam().path != Path::GpuKernel;
  }
  /// The emulator is too slow for the largest cases.
  static bool is_emulated() { return GetParam().path == Path::GpuKernel && device().is_cpu(); }

  /// Fails unless the op that was just called ran on this route.
  static void expect_route(const char* op) {
    EXPECT_TRUE(!is_emulated() || LaunchWatch::take_proof()) << op << " launched no kernel";
    const PathReport report = last_path();
    EXPECT_EQ(report.op, op);
    EXPECT_EQ(report.path, GetParam().path);
    EXPECT_EQ(report.detail, GetParam().detail);
  }

 private:
  std::shared_ptr<void> entered_ = GetParam().enter();
  PathGuard guard_{GetParam().path};
  std::unique_ptr<LaunchWatch> watch_ = is_emulated() ? std::make_unique<LaunchWatch>() : nullptr;
};

#define RUN_ON_EVERY_PATH(Suite)                                                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(::hearth::testing::all_routes()), \
                           ::testing::PrintToStringParamName())

/// A line of a table in tests/cases, which `./dev gpu-check` reads too.
class CaseLine {
 public:
  /// The first line of the file gives every name with its default.
  static std::vector<CaseLine> read(const std::string& table);

  [[nodiscard]] double number(const std::string& name) const { return std::stod(values_.at(name)); }
  [[nodiscard]] int64_t count(const std::string& name) const {
    return std::stoll(values_.at(name));
  }
  [[nodiscard]] bool flag(const std::string& name) const { return count(name) != 0; }
  [[nodiscard]] const std::string& word(const std::string& name) const { return values_.at(name); }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::map<std::string, std::string> values_;
};

/// Detached copies that need gradients, on `device`, converted to `dtype` if one is given.
inline std::vector<Tensor> leaves(const std::vector<Tensor>& tensors, c10::Device device,
                                  std::optional<at::ScalarType> dtype = {}) {
  std::vector<Tensor> copies;
  copies.reserve(tensors.size());
  for (const Tensor& t : tensors) {
    copies.push_back(t.defined()
                         ? t.to(device, dtype.value_or(t.scalar_type())).detach().requires_grad_()
                         : Tensor());
  }
  return copies;
}

/// `outputs`, then the gradients of the defined `inputs`, for output gradients that are the same on
/// every call and exact in every type.
std::vector<Tensor> with_gradients(std::vector<Tensor> outputs, const std::vector<Tensor>& inputs);

inline void expect_all_close(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected,
                             double tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(close(actual[i], expected[i], tolerance)) << "result " << i;
  }
}

}  // namespace hearth::testing
