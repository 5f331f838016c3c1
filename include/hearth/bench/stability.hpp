#pragma once

#include <hearth/train/train_step.hpp>

#include <deque>

namespace hearth {

struct StabilityOptions {
  double exploding_norm = 1e4;  ///< Of one parameter's gradient, before clipping.
  double vanishing_norm = 1e-8;
  int64_t vanishing_steps = 20;  ///< In a row below that norm.
  int64_t trend_steps = 300;     ///< The latest losses that the trend is taken from; at least 30.
};

enum class Instability : std::uint8_t {
  NonFiniteLoss,
  NonFiniteGradient,
  ExplodingGradient,
  VanishingGradient,
};

/// Unknown for fewer than 30 losses.
enum class LossTrend : std::uint8_t { Unknown, Converging, Flat, Diverging };

/// Such as "exploding gradient" and "converging".
HEARTH_API std::string_view to_string(Instability kind);
HEARTH_API std::string_view to_string(LossTrend trend);

/// The first time that a kind of trouble showed in a parameter.
struct StabilityFinding {
  Instability kind = Instability::NonFiniteLoss;
  std::string parameter = {};  ///< Empty for the loss.
  int64_t step = 0;            ///< Of those checked, from 0.
  double value = 0;            ///< The loss, or the gradient's norm.
};

/// Watches a run's losses and gradients. Each check waits for the device once.
class HEARTH_API StabilityValidator {
 public:
  /// Checks at the end of each window for as long as it lives. The step must outlive it, and takes
  /// one validator. An overflow that loss scaling can still back away from is no finding.
  explicit StabilityValidator(TrainStep& step, const StabilityOptions& options = {});
  /// For your own loop, which calls `check`.
  explicit StabilityValidator(const torch::nn::Module& model, const StabilityOptions& options = {});
  ~StabilityValidator();
  StabilityValidator(const StabilityValidator&) = delete;
  StabilityValidator& operator=(const StabilityValidator&) = delete;

  /// Call it after backward and any unscaling, and before clipping.
  void check(const at::Tensor& loss);

  [[nodiscard]] const std::vector<StabilityFinding>& findings() const { return findings_; }
  /// Whether there was no NaN, Inf or exploding gradient.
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
