// An optimizer as a part of a TrainingState. A weight is known by its place in `held_by`.
#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <unordered_set>

#include "runtime/trained.hpp"
#include "train/adam_state.hpp"
#include "train/matching.hpp"
#include "train/optimizer_archive.hpp"
#include "train/optimizer_fields.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth::detail {
namespace {

using OptimizerStates =
    std::remove_reference_t<decltype(std::declval<torch::optim::Optimizer>().state())>;

std::string group_key(size_t group) { return c10::str("groups.", group, '.'); }
std::string state_key(size_t place) { return c10::str("state.", place, '.'); }

/// Builds the state of each weight around the memory of its present state, which it leaves as it is
/// until the load's second stage.
class StateBuilder {
 public:
  StateBuilder(torch::optim::Optimizer& optimizer, Restore& restore)
      : optimizer_(optimizer), restore_(restore), weights_(held_by(optimizer)) {
    for (const at::Tensor& weight : weights_) elements_ += weight.numel();
  }

  void build(const OptimizerKind& kind, const StoredMap& saved) {
    const auto states = std::make_shared<OptimizerStates>();
    for (size_t place = 0; place < weights_.size(); ++place) {
      const StoredMap own = under(state_key(place), saved);
      if (own.empty()) continue;
      void* const address = weights_[place].unsafeGetTensorImpl();
      const auto old = optimizer_.state().find(address);
      const bool has_old = old != optimizer_.state().end() && old->second;
      const TensorMap present = has_old ? tensors_of(*old->second) : TensorMap();
      auto& state = (*states)[address] = kind.new_state();
      auto* moments = dynamic_cast<Moments*>(state.get());
      set_fields(*state, own, [&](const std::string& key, const StoredTensor& stored) {
        const Slot slot{weights_[place], moments != nullptr, kind.family == "LBFGS"};
        const auto reusable = present.find(key);
        return target_for(slot, state_key(place) + key, stored,
                          reusable != present.end() ? reusable->second : at::Tensor());
      });
      if (moments != nullptr) moments->step = moments->step.to(weights_[place].device());
    }
    restore_.finish.emplace_back(
        [&live = optimizer_.state(), states] { live = std::move(*states); });
  }

 private:
  struct Slot {
    at::Tensor weight;
    bool fused;
    bool flat;  ///< The state is that of all weights in a row.
  };

  at::Tensor target_for(const Slot& slot, const std::string& key, const StoredTensor& stored,
                        const at::Tensor& present) {
    const at::Tensor& weight = slot.weight;
    const int64_t count = c10::multiply_integers(stored.sizes());
    TORCH_CHECK(slot.flat ? count == 1 || count == elements_ : stored.sizes() == weight.sizes(),
                "it is of other parameter groups: ", key, " has the shape ", stored.sizes(),
                ", which does not fit a weight of shape ", weight.sizes());
    at::ScalarType dtype = slot.fused && c10::isReducedFloatingType(weight.scalar_type())
                               ? at::kFloat
                               : weight.scalar_type();
    if (key.ends_with(Moments::kMasterKey) && dtype == weight.scalar_type()) return {};
    if (c10::isIntegralType(stored.dtype(), /*includeBool=*/true)) dtype = stored.dtype();
    if (!stored.is_dense())  // SGD's momentum of a sparse gradient
      return stored.read().to(weight.device(), dtype, /*non_blocking=*/false, /*copy=*/true);

    const bool reuse = present.defined() && present.layout() == at::kStrided &&
                       present.sizes() == stored.sizes() && present.scalar_type() == dtype &&
                       present.device() == weight.device() &&
                       present.is_non_overlapping_and_dense() &&
                       reused_.insert(present.const_data_ptr()).second;
    const auto options = weight.options().dtype(dtype).layout(at::kStrided);
    at::Tensor target = reuse       ? present
                        : slot.flat ? at::empty(stored.sizes(), options)
                                    : at::empty_like(weight, options);
    restore_.finish.push_back(prepare_copy({{key, target}}, {{key, stored}}));
    return target;
  }

  torch::optim::Optimizer& optimizer_;
  Restore& restore_;
  std::vector<at::Tensor> weights_;
  int64_t elements_ = 0;
  std::unordered_set<const void*> reused_;
};

class OptimizerPart {
 public:
  OptimizerPart(std::string name, torch::optim::Optimizer& optimizer, const TrainStep* step)
      : name_(std::move(name)), optimizer_(optimizer), step_(step) {
    drop_repeats(optimizer_);
    // Once a run is under way, a scheduler may have changed the rates.
    if (kind_of(optimizer) == nullptr) return;
    const bool fresh = step != nullptr ? step->steps() == 0 : !has_stepped();
    if (!fresh && step != nullptr) first_rates_ = step->first_rates();
    if (!fresh) return;
    for (const auto& group : optimizer.param_groups())
      first_rates_.push_back(group.options().get_lr());
  }

  TensorMap save(const std::vector<at::Tensor>& placed) {
    drop_repeats(optimizer_);
    TensorMap tensors = outside_weights(placed);
    tensors["class"] = tensor_of(class_name(optimizer_));
    tensors["initial_lr"] = at::tensor(initial_rates(), at::kDouble);
    if (!is_plain(optimizer_)) {
      tensors["archive"] = archive_of(optimizer_);
      return tensors;
    }
    tensors.merge(options());
    tensors["group_sizes"] = at::tensor(group_sizes(), at::kLong);
    const std::vector<at::Tensor> weights = held_by(optimizer_);
    for (size_t place = 0; place < weights.size(); ++place) {
      const auto state = optimizer_.state().find(weights[place].unsafeGetTensorImpl());
      if (state != optimizer_.state().end() && state->second)
        put_under(state_key(place), tensors_of(*state->second), tensors);
    }
    return tensors;
  }

  void load(const StoredMap& saved, Restore& restore) {
    drop_repeats(optimizer_);
    const std::string own_class = class_name(optimizer_);
    const std::string saved_class =
        saved.contains("class") ? std::string(bytes_of(read_named(saved, "class"))) : own_class;
    if (saved_class != own_class)
      restore.differs(name_ + " class", saved_class, own_class, /*saved_holds=*/false);
    const RunSettings before = settings();
    const std::vector<double> rates_before = initial_rates();
    restore.undo.emplace_back([this, old = as_stored(options()), rates = first_rates_] {
      set_options(old);
      first_rates_ = rates;
    });
    if (saved.contains("archive")) {
      load_from_archive(read_named(saved, "archive"), restore);
    } else {
      load_plain(saved_class, saved, restore);
    }
    restore.compare(settings(), before, /*saved_holds=*/true);
    load_initial_rates(saved, rates_before, restore);
    load_outside_weights(saved, restore);
  }

 private:
  [[nodiscard]] bool has_stepped() const {
    return std::ranges::any_of(optimizer_.state(), [](const auto& entry) {
      const TensorMap state = entry.second ? tensors_of(*entry.second) : TensorMap();
      return !state.contains("step") || state.at("step").template item<int64_t>() > 0;
    });
  }

  /// What each group's rate was before any schedule changed it, where that is known.
  [[nodiscard]] std::vector<double> initial_rates() const {
    if (step_ == nullptr || step_->scheduler() == nullptr) return first_rates_;
    return as_vector<double>(step_->scheduler()->state_dict().at("peaks"));
  }

  template <class Number>
  static std::vector<Number> as_vector(const at::Tensor& tensor) {
    const auto* values = tensor.const_data_ptr<Number>();
    return {values, values + tensor.numel()};
  }

  [[nodiscard]] std::vector<int64_t> group_sizes() const {
    std::vector<int64_t> sizes;
    for (const auto& group : optimizer_.param_groups()) sizes.push_back(std::ssize(group.params()));
    return sizes;
  }

  [[nodiscard]] std::string label(size_t group) const {
    return optimizer_.param_groups().size() > 1 ? c10::str(name_, " group ", group, ' ')
                                                : name_ + ' ';
  }

  [[nodiscard]] TensorMap options() const {
    TensorMap tensors;
    auto& groups = optimizer_.param_groups();
    for (size_t group = 0; group < groups.size(); ++group)
      put_under(group_key(group), tensors_of(groups[group].options()), tensors);
    return tensors;
  }

  void set_options(const StoredMap& saved) {
    auto& groups = optimizer_.param_groups();
    for (size_t group = 0; group < groups.size(); ++group)
      set_fields(groups[group].options(), under(group_key(group), saved));
  }

  /// Without the rates, which move.
  [[nodiscard]] RunSettings settings() const {
    RunSettings all;
    auto& groups = optimizer_.param_groups();
    for (size_t group = 0; group < groups.size(); ++group) {
      put_under(label(group), settings_of(groups[group].options()), all);
      all.erase(label(group) + "lr");
    }
    return all;
  }

  [[nodiscard]] TensorMap outside_weights(const std::vector<at::Tensor>& placed) const {
    std::unordered_set<std::string> elsewhere;
    for (const at::Tensor& tensor : placed) elsewhere.insert(identity_of(tensor));
    TensorMap outside;
    const std::vector<at::Tensor> weights = held_by(optimizer_);
    for (size_t place = 0; place < weights.size(); ++place) {
      if (!elsewhere.contains(identity_of(weights[place])))
        outside[c10::str("weights.", place)] = weights[place];
    }
    return outside;
  }

  void load_from_archive(const at::Tensor& bytes, Restore& restore) {
    if (restore.may_refuse && is_plain(optimizer_)) {
      const auto old = std::make_shared<OptimizerStates>(std::exchange(optimizer_.state(), {}));
      restore.undo.emplace_back([this, old] { optimizer_.state() = std::move(*old); });
    } else if (restore.may_refuse) {
      restore.undo.emplace_back(
          [this, old = archive_of(optimizer_)] { load_archive(optimizer_, old); });
    }
    load_archive(optimizer_, bytes);
  }

  void load_plain(const std::string& saved_class, const StoredMap& saved, Restore& restore) {
    const OptimizerKind* theirs = kind_named(saved_class);
    const OptimizerKind* ours = kind_of(optimizer_);
    TORCH_CHECK(theirs != nullptr && ours != nullptr && theirs->family == ours->family,
                "it is of another optimizer: ", class_name(optimizer_), " cannot use the state of ",
                saved_class);
    const auto sizes = as_vector<int64_t>(read_named(saved, "group_sizes"));
    TORCH_CHECK(sizes == group_sizes(), "it is of other parameter groups, which hold ",
                at::IntArrayRef(sizes), " weights and not ", at::IntArrayRef(group_sizes()));
    set_options(saved);
    StateBuilder(optimizer_, restore).build(*ours, saved);
  }

  void load_initial_rates(const StoredMap& stored, const std::vector<double>& present,
                          Restore& restore) {
    const auto saved = stored.contains("initial_lr")
                           ? as_vector<double>(read_named(stored, "initial_lr"))
                           : std::vector<double>();
    for (size_t group = 0; group < std::min(saved.size(), present.size()); ++group) {
      if (saved[group] == present[group]) continue;
      restore.differs(label(group) + "lr", setting_text(saved[group]), setting_text(present[group]),
                      /*saved_holds=*/true);
    }
    first_rates_ = saved;
  }

  void load_outside_weights(const StoredMap& saved, Restore& restore) const {
    TensorMap targets;
    StoredMap sources;
    std::vector<std::string> absent;
    for (const auto& [key, weight] : outside_weights(restore.placed)) {
      if (const auto source = saved.find(key); source != saved.end()) {
        targets.emplace(key, weight);
        sources.insert(*source);
      } else {
        absent.push_back(c10::str(key, " of shape ", weight.sizes()));
      }
    }
    check_matching(targets, sources, /*strict=*/true);
    restore.finish.push_back(prepare_copy(targets, sources));
    if (absent.empty()) return;
    restore.differences.push_back({c10::str("the file lacks weights that only \"", name_,
                                            "\" holds: ", c10::Join(", ", absent)),
                                   "they keep their present values"});
  }

  std::string name_;
  torch::optim::Optimizer& optimizer_;
  const TrainStep* step_;
  std::vector<double> first_rates_;
};

}  // namespace

StatePart optimizer_part(const std::string& name, torch::optim::Optimizer& optimizer,
                         const TrainStep* step) {
  const auto part = std::make_shared<OptimizerPart>(name, optimizer, step);
  return {.name = name,
          .save = std::bind_front(&OptimizerPart::save, part),
          .load = std::bind_front(&OptimizerPart::load, part),
          .optimizer = &optimizer};
}

}  // namespace hearth::detail
