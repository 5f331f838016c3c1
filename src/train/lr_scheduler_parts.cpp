// LibTorch's schedulers as parts of a TrainingState. They offer no way to read or set their state.
#include <ATen/ATen.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>

#include "train/state_part.hpp"

namespace hearth {
namespace {

using torch::optim::LRScheduler;
using torch::optim::StepLR;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

// An explicit instantiation may name private members. Each one here defines `members(scheduler)`,
// which gives references to them, so a LibTorch that renames one fails to compile.
template <class Owner>
struct Opened {
  Owner& owner;
};

auto members(Opened<LRScheduler> opened);
auto members(Opened<StepLR> opened);
auto members(Opened<Plateau> opened);

template <class Owner, auto... kMembers>
struct Opener {
  friend auto members(Opened<Owner> opened) { return std::tie(opened.owner.*kMembers...); }
};

template struct Opener<LRScheduler, &LRScheduler::step_count_>;
template struct Opener<StepLR, &StepLR::step_size_, &StepLR::gamma_>;
template struct Opener<Plateau, &Plateau::best, &Plateau::num_bad_epochs,
                       &Plateau::cooldown_counter, &Plateau::last_epoch, &Plateau::mode,
                       &Plateau::factor, &Plateau::patience, &Plateau::threshold,
                       &Plateau::threshold_mode, &Plateau::cooldown, &Plateau::min_lrs>;

/// Places among the members of `Plateau`.
enum PlateauMember : uint8_t {
  kBest,
  kBadEpochs,
  kCooldownCounter,
  kLastEpoch,
  kMode,
  kFactor,
  kPatience,
  kThreshold,
  kThresholdMode,
  kCooldown,
  kLeastRates
};

detail::RunSettings plateau_settings(const std::string& name, Plateau& scheduler) {
  const auto own = members(Opened<Plateau>{scheduler});
  return {{name + " mode", get<kMode>(own) == Plateau::min ? "min" : "max"},
          {name + " factor", detail::setting_text(get<kFactor>(own))},
          {name + " patience", std::to_string(get<kPatience>(own))},
          {name + " threshold", detail::setting_text(get<kThreshold>(own))},
          {name + " threshold_mode", get<kThresholdMode>(own) == Plateau::rel ? "rel" : "abs"},
          {name + " cooldown", std::to_string(get<kCooldown>(own))},
          {name + " min_lr", c10::str(at::ArrayRef<float>(get<kLeastRates>(own)))}};
}

}  // namespace

detail::StatePart detail::lr_scheduler_part(const std::string& name, LRScheduler& scheduler) {
  unsigned& count = get<0>(members(Opened<LRScheduler>{scheduler}));
  StatePart part = small_part(
      name,
      [&count] { return TensorMap{{"step_count", at::scalar_tensor(int64_t{count}, at::kLong)}}; },
      [&count](const TensorMap& state) { count = state.at("step_count").item<int64_t>(); });
  part.settings = [name, &scheduler] {
    RunSettings settings{{name, c10::demangle(typeid(scheduler).name())}};
    if (auto* step_lr = dynamic_cast<StepLR*>(&scheduler)) {
      const auto [step_size, gamma] = members(Opened<StepLR>{*step_lr});
      settings[name + " step_size"] = std::to_string(step_size);
      settings[name + " gamma"] = setting_text(gamma);
    }
    return settings;
  };
  return part;
}

TrainingState& TrainingState::add(const std::string& name, LRScheduler& scheduler) {
  return add(detail::lr_scheduler_part(name, scheduler));
}

TrainingState& TrainingState::add(const std::string& name, Plateau& scheduler) {
  const auto own = members(Opened<Plateau>{scheduler});
  const auto save = [own] {
    return TensorMap{{"best", at::scalar_tensor(get<kBest>(own), at::kFloat)},
                     {"num_bad_epochs", at::scalar_tensor(get<kBadEpochs>(own), at::kInt)},
                     {"cooldown_counter", at::scalar_tensor(get<kCooldownCounter>(own), at::kInt)},
                     {"last_epoch", at::scalar_tensor(get<kLastEpoch>(own), at::kInt)}};
  };
  detail::StatePart part = detail::small_part(name, save, [own](const TensorMap& state) {
    get<kBest>(own) = state.at("best").item<float>();
    get<kBadEpochs>(own) = state.at("num_bad_epochs").item<int>();
    get<kCooldownCounter>(own) = state.at("cooldown_counter").item<int>();
    get<kLastEpoch>(own) = state.at("last_epoch").item<int>();
  });
  part.settings = [name, &scheduler] { return plateau_settings(name, scheduler); };
  return add(std::move(part));
}

}  // namespace hearth
