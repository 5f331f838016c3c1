#pragma once

#include <hearth/runtime/hardware_manager.hpp>

namespace hearth {

/// Tensor memory on the manager's device, in bytes.
struct MemoryRecord {
  std::string label = {};  ///< The name that `snapshot` or `scope` was given. A step has none.
  /// What was allocated at a scope's start, or at the snapshot or step before this one.
  uint64_t before = 0;
  uint64_t after = 0;  ///< What was allocated when the record ended.
  uint64_t peak = 0;   ///< The most that was allocated between the two.
};

/// Follows the tensor memory of the manager's device. It uses the device's peak counter, so use
/// one profiler at a time, and don't reset the peak meanwhile. The manager must outlive it.
class HEARTH_API MemoryProfiler {
 public:
  /// Resets the device's peak counter, and starts the first snapshot and the first step.
  explicit MemoryProfiler(const HardwareManager& hardware);

  /// Records the memory now, and its peak since the last snapshot.
  void snapshot(std::string label);

  /// Adds a record to its profiler when it is destroyed. It must not outlive the profiler.
  class [[nodiscard]] Scope {
   public:
    ~Scope() { profiler_.close_scope(); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    friend MemoryProfiler;
    explicit Scope(MemoryProfiler& profiler) : profiler_(profiler) {}
    MemoryProfiler& profiler_;
  };

  /// Records from here to the end of the result's life. Scopes nest.
  Scope scope(std::string label);

  /// Adds a record to `steps`. Call it at the same place in each step.
  void end_step();

  /// Returns the snapshots and scopes, in the order in which they ended.
  [[nodiscard]] const std::vector<MemoryRecord>& records() const { return records_; }
  /// Returns a record for each call of `end_step`, the earliest first.
  [[nodiscard]] const std::vector<MemoryRecord>& steps() const { return steps_; }
  /// Returns the most bytes that were allocated at once since the profiler was made.
  [[nodiscard]] uint64_t peak() const;

  /// Returns the bytes by which each step's end lies above the last one's: the median slope, which
  /// passes over the optimizer's first state and batches of changing size. 0 before the fourth
  /// step.
  [[nodiscard]] double growth_per_step() const;

  /// Returns the records as a table for people to read, followed by the peak and the growth.
  [[nodiscard]] std::string report() const;

 private:
  uint64_t look();
  void close_scope();

  const HardwareManager& hardware_;
  std::vector<MemoryRecord> records_;
  std::vector<MemoryRecord> steps_;
  std::vector<MemoryRecord> open_;  // since the last snapshot, since the last step, then the scopes
  uint64_t peak_ = 0;
};

}  // namespace hearth
