#pragma once

#include <hearth/runtime/hardware_manager.hpp>

namespace hearth {

/// Tensor memory on the manager's device, in bytes.
struct MemoryRecord {
  std::string label = {};
  uint64_t before = 0;  ///< At a scope's start, or at the snapshot before this one.
  uint64_t after = 0;
  uint64_t peak = 0;  ///< Between the two.
};

/// Follows the tensor memory of the manager's device. It uses the device's peak counter, so use
/// one profiler at a time, and don't reset the peak meanwhile. The manager must outlive it.
class HEARTH_API MemoryProfiler {
 public:
  explicit MemoryProfiler(const HardwareManager& hardware);

  /// Records the memory now, and its peak since the last snapshot.
  void snapshot(std::string label);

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

  /// Call it at the same place in each step.
  void end_step();

  /// Snapshots and scopes, in the order in which they ended.
  [[nodiscard]] const std::vector<MemoryRecord>& records() const { return records_; }
  [[nodiscard]] const std::vector<MemoryRecord>& steps() const { return steps_; }
  /// Since it was made.
  [[nodiscard]] uint64_t peak() const;

  /// The bytes by which each step's end lies above the last one's: the median slope, which passes
  /// over the optimizer's first state and batches of changing size. 0 before the fourth step.
  [[nodiscard]] double growth_per_step() const;

  /// All of that as a table.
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
