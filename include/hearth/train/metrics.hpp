#pragma once

#include <hearth/train/train_step.hpp>

#include <filesystem>
#include <memory>
#include <string>

namespace hearth {

/// Says which files `Metrics` writes, and how often.
struct MetricsOptions {
  /// The files are brought up to date after this many steps. Each time, the host waits for the
  /// device.
  int64_t flush_steps = 100;
  /// They are also brought up to date after this many seconds, if that comes first.
  double flush_seconds = 30;
  /// Whether to write TensorBoard's event files beside `metrics.jsonl`.
  bool tensorboard = true;
};

/// Writes the numbers of each optimizer step, and your own, as JSON Lines and for TensorBoard:
///
///     hearth::Metrics metrics(step, "run");
///     step(...);
///     metrics.log("validation/loss", loss);
///
/// A tag has one value for each step. When training goes on from an earlier step, as after a
/// resume, the values of later steps move to `metrics.discarded.jsonl`. Rehearsals write nothing.
/// With several ranks, only rank 0 writes, and nothing is exchanged. Use it on the step's thread.
class HEARTH_API Metrics {
 public:
  /// The step must outlive this. Makes the folder, or continues the files in it. Throws if they
  /// cannot be written, are of a later version, or are in use by another `Metrics`.
  Metrics(TrainStep& step, const std::filesystem::path& folder, const MetricsOptions& options = {});
  /// Flushes. It logs a failure as an error.
  ~Metrics();
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;

  /// Adds a value to the step that is under way, or else to the last one. Several values of a tag
  /// in one step give their mean. A tag is any UTF-8 text but those that the step itself writes.
  void log(const std::string& tag, double value);
  /// Does the same for a tensor of one element, on any device. It is copied there, and read at the
  /// next flush.
  void log(const std::string& tag, const at::Tensor& value);

  /// Writes all values so far, and syncs the files. Saving a `TrainingState` of the step does too.
  ///
  /// It throws if a write fails. A flush that you did not call logs an error instead, so that
  /// training goes on. Either way, the values are kept for the next one.
  void flush();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace hearth
