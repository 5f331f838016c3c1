// Which implementation of an op runs: forcing one, and asking which one ran.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace hearth {

enum class Path : std::uint8_t {
  Auto,       ///< The fastest one that can run on the tensors' device.
  CpuKernel,  ///< The fused, vectorised kernel.
  GpuKernel,  ///< The fused CUDA or HIP kernel.
  Composite,  ///< Plain LibTorch calls, on any device.
  LibTorch,   ///< A fused op of LibTorch's own, for the calls that it covers.
};

/// "auto", "cpu", "gpu", "composite" or "libtorch".
HEARTH_API std::string_view to_string(Path path);

struct PathReport {
  std::string op;  ///< Empty until an op has run.
  Path path = Path::Auto;
  std::string detail;  ///< The kernel's instruction set or back end, or why no kernel ran.
};

/// The path of the last Hearth op that this thread called. Its backward takes the same path.
HEARTH_API PathReport last_path();

namespace detail {
HEARTH_API Path exchange_forced_path(Path path);
/// While `log` is not null, this thread's ops append their reports to it.
HEARTH_API std::vector<PathReport>* exchange_path_log(std::vector<PathReport>* log);
}  // namespace detail

/// Forces a path on the ops that this thread calls in a scope. An op that cannot take it throws.
class PathGuard {
 public:
  explicit PathGuard(Path path) : previous_(detail::exchange_forced_path(path)) {}
  ~PathGuard() { detail::exchange_forced_path(previous_); }
  PathGuard(const PathGuard&) = delete;
  PathGuard& operator=(const PathGuard&) = delete;

 private:
  Path previous_;
};

}  // namespace hearth
