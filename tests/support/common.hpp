// What most tests use: comparisons, error checks, files and the environment.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/types.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace hearth::testing {

using at::Tensor;
using ::testing::HasSubstr;

/// Whether the shapes agree and no element differs by more than `tolerance` times the larger of 1
/// and the expected tensor's largest magnitude. NaN never passes.
inline ::testing::AssertionResult close(const Tensor& actual, const Tensor& expected,
                                        double tolerance = 1e-5) {
  if (!actual.defined() || !expected.defined()) return ::testing::AssertionFailure() << "undefined";
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure() << c10::str(actual.sizes(), " against ", expected.sizes());
  }
  if (actual.numel() == 0) return ::testing::AssertionSuccess();
  const Tensor wanted = expected.detach().cpu().to(at::kDouble);
  const auto error = (actual.detach().cpu().to(at::kDouble) - wanted).abs().max().item<double>();
  const double allowed = tolerance * std::max(wanted.abs().max().item<double>(), 1.0);
  if (error <= allowed) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "off by " << error << ", allowed " << allowed;
}

/// What results of this type may be off by, against float64.
inline double tolerance_for(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble: return 1e-11;
    case at::kHalf: return 4e-3;
    case at::kBFloat16: return 3e-2;
    default: return 2e-5;
  }
}

/// The message of the c10::Error that `body` throws.
template <class F>
std::string error_of(const F& body) {
  try {
    body();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "(nothing was thrown)";
}

#define EXPECT_ERROR(statement, text) \
  EXPECT_THAT(::hearth::testing::error_of([&] { (void)(statement); }), ::testing::HasSubstr(text))

inline std::string variable_or(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : fallback;
}

/// Where the runtime tests run: the CPU, unless HEARTH_TEST_DEVICE names another device.
inline c10::Device test_device() { return {variable_or("HEARTH_TEST_DEVICE", "cpu")}; }

inline std::filesystem::path public_data(const std::string& name) {
  return std::filesystem::path(variable_or("HEARTH_DATA_DIR", "../shared/data")) / name;
}

#define SKIP_WITHOUT(path) \
  if (!std::filesystem::exists(path)) GTEST_SKIP() << "no " << (path) << "; set HEARTH_DATA_DIR"

class TempFolder {
 public:
  TempFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "hearth test XXXXXX";
    path_ = mkdtemp(pattern.data());
  }
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(const std::string& name, std::string_view content) {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name, std::ios::binary) << content;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value, 1);
  }
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  const char* name_;
  std::optional<std::string> old_;
};

}  // namespace hearth::testing
