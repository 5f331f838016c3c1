#pragma once

#include <hearth/bench/statistical_sampler.hpp>

#include <filesystem>
#include <map>

namespace hearth {

/// A figure where less is better, and the range in which its noise lies.
struct Figure {
  double value = 0;
  double low = 0;
  double high = 0;
};

/// Figures by name, and what they were measured on.
struct Baseline {
  std::map<std::string, std::string> hardware = {};
  std::map<std::string, Figure> figures = {};
};

/// Throws, naming the file, if it is damaged, newer or beyond 16 MiB.
HEARTH_API Baseline read_baseline(const std::filesystem::path& path);

enum class Verdict : std::uint8_t { Same, Regression, Improvement };

/// "same", "regression" or "improvement".
HEARTH_API std::string_view to_string(Verdict verdict);

struct FigureChange {
  std::string name = {};
  double baseline = 0;
  double current = 0;
  Verdict verdict = Verdict::Same;
};

struct HEARTH_API BaselineComparison {
  std::vector<FigureChange> changes = {};
  /// Hardware that differs, and figures that the baseline lacks.
  std::vector<std::string> warnings = {};

  /// 1 if there is a regression, and otherwise 0: something for `main` to return.
  [[nodiscard]] int exit_code() const;
  /// All of it, for people to read.
  [[nodiscard]] std::string report() const;
};

/// Collects a run's figures, to save as a baseline or to compare with one.
class HEARTH_API PerformanceTracker {
 public:
  explicit PerformanceTracker(const HardwareManager& hardware);

  /// The median. Its noise is the middle half of the samples, or its interval if that is wider.
  void record(const std::string& name, const Statistics& statistics);
  /// A figure without noise, such as bytes. It is finite, and not negative.
  void record(const std::string& name, double value);

  /// Replaces the file atomically.
  void save(const std::filesystem::path& path) const;

  /// A figure has changed if it differs by more than the share `threshold`, and the two ranges of
  /// noise do not touch. Throws if the baseline has none of these figures.
  [[nodiscard]] BaselineComparison compare(const Baseline& baseline, double threshold = 0.1) const;

 private:
  Baseline current_;
};

}  // namespace hearth
