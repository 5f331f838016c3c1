// Which implementation of an op runs: forcing one, and asking which ones ran.
#pragma once

#include <hearth/detail/export.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hearth {

/// One of the implementations of an op. All of them compute the same, up to rounding and dropout's
/// draws.
enum class Path : std::uint8_t {
  Auto,       ///< The fastest one that can run on the tensors' device.
  CpuKernel,  ///< The fused, vectorised kernel.
  GpuKernel,  ///< The fused CUDA or HIP kernel.
  Composite,  ///< Plain LibTorch calls, on any device.
  LibTorch,   ///< A fused op of LibTorch's own, for the calls that it covers.
};

/// Returns "auto", "cpu", "gpu", "composite" or "libtorch".
HEARTH_API std::string_view to_string(Path path);

/// Which implementation one call of an op took.
struct PathReport {
  std::string op;          ///< The op's name, such as "gated_ffn". It is empty until an op has run.
  Path path = Path::Auto;  ///< The path that ran. It is `Auto` only until an op has run.
  std::string detail;      ///< The kernel's instruction set or back end, or why no kernel ran.
};

/// Returns the path of the last Hearth op that this thread called. Its backward takes the same
/// path.
HEARTH_API PathReport last_path();

namespace detail {

/// What the guards of one thread force. It needs no destructor, so a static guard may outlive it.
struct ForcedPaths {
  static constexpr size_t kMaxOps = 64;

  Path for_all = Path::Auto;
  std::array<std::optional<Path>, kMaxOps> for_one = {};
};

/// One of a thread's recorders, which form a list.
struct PathRecording {
  std::vector<PathReport> reports;
  PathRecording* next = nullptr;
};

HEARTH_API ForcedPaths& forced_paths();

/// Each returns what was forced before. The second throws unless `op` names an op.
HEARTH_API Path exchange_forced_path(Path path);
HEARTH_API std::optional<Path> exchange_forced_path(const std::string& op,
                                                    std::optional<Path> path);

}  // namespace detail

/// Forces a path on the ops that this thread calls in a scope. An op that cannot take it throws.
class PathGuard {
 public:
  /// Forces `path` on every op.
  explicit PathGuard(Path path) : previous_(detail::exchange_forced_path(path)) {}

  /// Forces `path` for the op that reports itself as `op`, such as "gated_ffn". This takes
  /// precedence over a guard for every op, so `Path::Auto` exempts `op` from that. Throws if there
  /// is no such op.
  PathGuard(Path path, std::string op)
      : previous_(detail::exchange_forced_path(op, path)), op_(std::move(op)) {}

  ~PathGuard() {
    if (op_.empty()) {
      detail::exchange_forced_path(*previous_);
    } else {
      detail::exchange_forced_path(op_, previous_);
    }
  }
  PathGuard(const PathGuard&) = delete;
  PathGuard& operator=(const PathGuard&) = delete;

 private:
  std::optional<Path> previous_;
  std::string op_;
};

/// Records the path of each op that this thread calls while it lives, such as those of one step.
/// Several may live at once, and each sees every call. Destroy it on the thread that made it.
class HEARTH_API PathRecorder {
 public:
  /// Starts to record, with an empty list.
  PathRecorder();
  ~PathRecorder();
  PathRecorder(const PathRecorder&) = delete;
  PathRecorder& operator=(const PathRecorder&) = delete;

  /// Returns a report for each forward call, in order. A call's backward takes the same path. The
  /// calls that a checkpoint repeats are listed again where backward runs on this thread, as on the
  /// CPU.
  [[nodiscard]] const std::vector<PathReport>& reports() const { return recording_.reports; }

 private:
  detail::PathRecording recording_;
};

}  // namespace hearth
