#pragma once

#include <hearth/train/train_step.hpp>

#include <deque>

namespace hearth {

/// The thresholds of a `StabilityValidator`.
struct StabilityOptions {
  /// One parameter's gradient explodes if its 2-norm, before clipping, is above this.
  double exploding_norm = 1e4;
  double vanishing_norm = 1e-8;  ///< It vanishes if its 2-norm stays below this.
  int64_t vanishing_steps = 20;  ///< It must stay there for this many checks in a row.
  int64_t trend_steps = 300;     ///< The latest losses that the trend is taken from; at least 30.
};

/// The kinds of trouble that a `StabilityValidator` finds.
enum class Instability : std::uint8_t {
  NonFiniteLoss,      ///< The loss is NaN or Inf.
  NonFiniteGradient,  ///< The norm of a parameter's gradient is NaN or Inf.
  ExplodingGradient,  ///< That norm is above `exploding_norm`.
  VanishingGradient,  ///< That norm has been below `vanishing_norm` for `vanishing_steps` checks.
};

/// Where the loss is heading. `StabilityValidator::trend` gives the thresholds.
enum class LossTrend : std::uint8_t {
  Unknown,     ///< There are fewer than 30 losses so far.
  Converging,  ///< The latest losses are clearly below earlier ones.
  Flat,        ///< The loss neither converges nor diverges.
  Diverging    ///< The loss has clearly risen, or the last one is not finite.
};

/// Returns words for a message, such as "exploding gradient".
HEARTH_API std::string_view to_string(Instability kind);
/// Returns "unknown", "converging", "flat" or "diverging".
HEARTH_API std::string_view to_string(LossTrend trend);

/// The first time that a kind of trouble showed in a parameter.
struct StabilityFinding {
  /// Each kind is reported once for each parameter.
  Instability kind = Instability::NonFiniteLoss;
  std::string parameter = {};  ///< Its name in `named_parameters`. It is empty for the loss.
  int64_t step = 0;            ///< The number of checks before the one that found it.
  double value = 0;            ///< The loss, or the gradient's norm.
};

/// Watches a run's losses and gradients. Each check waits for the device once.
class HEARTH_API StabilityValidator {
 public:
  /// Checks at the end of each window for as long as it lives. The step must outlive it. An
  /// overflow that loss scaling can still back away from is no finding.
  explicit StabilityValidator(TrainStep& step, const StabilityOptions& options = {});
  /// Watches `model` in your own loop, which calls `check`. Throws if an option is out of range.
  explicit StabilityValidator(const torch::nn::Module& model, const StabilityOptions& options = {});
  ~StabilityValidator();
  StabilityValidator(const StabilityValidator&) = delete;
  StabilityValidator& operator=(const StabilityValidator&) = delete;

  /// Looks at `loss`, which is one number or undefined, and at each gradient. Call it after
  /// backward and any unscaling, and before clipping.
  void check(const at::Tensor& loss);

  /// Returns all that was found so far, the earliest first.
  [[nodiscard]] const std::vector<StabilityFinding>& findings() const { return findings_; }
  /// Returns whether there was no NaN, Inf or exploding gradient.
  [[nodiscard]] bool stable() const;

  /// Compares the ranks of the latest losses with those of earlier ones, so spikes do not sway it.
  /// Converging means a fall of 2% beyond the noise. Diverging means a rise of 10%, within
  /// `trend_steps` or since the start, or a last loss that is not finite.
  [[nodiscard]] LossTrend trend() const;

 private:
  struct Watched {
    std::string name;
    at::Tensor parameter;
    int64_t small_in_a_row = 0;
    unsigned reported = 0;  // a bit for each kind
  };

  void check_gradient(Watched& watched, double norm);
  void report(Watched& watched, Instability kind, double value);

  StabilityOptions options_;
  TrainStep* step_ = nullptr;
  Hook hook_;
  std::vector<Watched> watched_;
  Watched loss_;
  std::vector<StabilityFinding> findings_;
  std::vector<double> first_losses_;
  std::deque<double> last_losses_;
  int64_t checks_ = 0;
};

}  // namespace hearth
