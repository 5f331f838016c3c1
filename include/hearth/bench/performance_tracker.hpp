#pragma once

#include <hearth/bench/statistical_sampler.hpp>

#include <filesystem>
#include <map>

namespace hearth {

/// A figure where less is better, and the range in which its noise lies.
struct Figure {
  double value = 0;  ///< The measurement, such as a median time. It is not negative.
  double low = 0;    ///< The lower end of the noise, from 0 to `value`.
  double high = 0;   ///< The upper end of the noise, which is at least `value`.
};

/// Figures by name, and what they were measured on.
struct Baseline {
  /// The processor, device, threads, precision and LibTorch of the run. A difference gives a
  /// warning.
  std::map<std::string, std::string> hardware = {};
  /// Each has the name that `PerformanceTracker::record` was given.
  std::map<std::string, Figure> figures = {};
};

/// Reads what `PerformanceTracker::save` wrote. Throws, naming the file, if it is damaged, newer or
/// beyond 16 MiB.
HEARTH_API Baseline read_baseline(const std::filesystem::path& path);

/// How a figure compares with its baseline.
enum class Verdict : std::uint8_t {
  Same,        ///< It is within the threshold, or the two ranges of noise touch.
  Regression,  ///< It has risen beyond both the threshold and the noise.
  Improvement  ///< It has fallen beyond both the threshold and the noise.
};

/// Returns "same", "regression" or "improvement".
HEARTH_API std::string_view to_string(Verdict verdict);

/// One figure that both this run and the baseline have.
struct FigureChange {
  std::string name = {};            ///< The name that it was recorded under.
  double baseline = 0;              ///< Its value in the saved run.
  double current = 0;               ///< Its value in this run.
  Verdict verdict = Verdict::Same;  ///< Whether the difference counts, and in which direction.
};

/// The result of `PerformanceTracker::compare`.
struct HEARTH_API BaselineComparison {
  /// It has an entry for each figure that both runs have, changed or not, sorted by name.
  std::vector<FigureChange> changes = {};
  /// They name hardware that differs, and figures that the baseline lacks.
  std::vector<std::string> warnings = {};

  /// Returns 1 if there is a regression, and otherwise 0: something for `main` to return.
  [[nodiscard]] int exit_code() const;
  /// Returns a line for each warning and each figure, for people to read.
  [[nodiscard]] std::string report() const;
};

/// Collects a run's figures, to save as a baseline or to compare with one.
class HEARTH_API PerformanceTracker {
 public:
  /// Notes the manager's hardware and settings for the baseline. It keeps no reference to the
  /// manager.
  explicit PerformanceTracker(const HardwareManager& hardware);

  /// Records the median. Its noise is the middle half of the samples, or its interval if that is
  /// wider.
  void record(const std::string& name, const Statistics& statistics);
  /// Records a figure without noise, such as bytes. It is finite, and not negative.
  void record(const std::string& name, double value);

  /// Writes the figures as JSON for `read_baseline`. It replaces the file atomically.
  void save(const std::filesystem::path& path) const;

  /// A figure has changed if it differs by more than the share `threshold`, and the two ranges of
  /// noise do not touch. Throws if the baseline has none of these figures.
  [[nodiscard]] BaselineComparison compare(const Baseline& baseline, double threshold = 0.1) const;

 private:
  Baseline current_;
};

}  // namespace hearth
