// A step has two parts. The first checks and allocates all that is needed, and may throw. Only the
// second writes weights and state, and it allocates no tensor.
#include <ATen/MemoryOverlap.h>
#include <ATen/OpMathType.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/train/fused_adam.hpp>

#include "runtime/trained.hpp"
#include "train/adam_state.hpp"

namespace hearth::detail {
namespace {

using at::Tensor;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

/// fp16 and bf16 gradients are widened about this many elements at a time, into the same memory.
constexpr int64_t kWidenedAtOnce = int64_t{1} << 24;
/// Each starts at a multiple of this, which the fused op's vector loads need.
constexpr int64_t kWidenedAlignment = 16;

void check_shape(const Tensor& weight, const Tensor& tensor) {
  TORCH_CHECK(tensor.sizes() == weight.sizes(),
              "fused Adam: a gradient or saved average has shape ", tensor.sizes(),
              ", but its parameter ", weight.sizes());
}

/// The fused op walks all its tensors in memory order, and does not check that the orders agree.
Tensor laid_out_like(const Tensor& weight, const Tensor& tensor, at::ScalarType type) {
  check_shape(weight, tensor);
  const bool same = tensor.strides() == weight.strides() && tensor.scalar_type() == type &&
                    tensor.device() == weight.device();
  if (same) return tensor;
  return at::empty_strided(weight.sizes(), weight.strides(), weight.options().dtype(type))
      .copy_(tensor);
}

Tensor as_real(const Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

/// An element that is no longer the rounding of its master was set by someone else, and wins. The
/// device compares them, since a write through `data()` or between replays tells the host nothing.
Tensor master_of(const Tensor& weight, const Tensor& saved, at::ScalarType type) {
  if (!saved.defined()) return laid_out_like(weight, weight, type);
  Tensor master = laid_out_like(weight, saved, type);
  const Tensor untouched = master.to(weight.scalar_type()).eq(weight);
  return at::where_out(master, untouched, master, weight.to(type));
}

/// One parameter, with its state in the layout and the type that the fused op needs.
struct Update {
  Update(const Tensor& trained, Moments state, bool amsgrad)
      : parameter(trained), moments(std::move(state)) {
    TORCH_CHECK(parameter.grad().layout() == at::kStrided,
                "fused Adam: a gradient is sparse; use SGD or Adagrad for that parameter");
    TORCH_CHECK(parameter.is_floating_point() || parameter.is_complex(),
                "fused Adam: a parameter has type ", parameter.scalar_type(),
                "; expected floating-point or complex numbers");
    check_shape(parameter, parameter.grad());
    at::assert_no_internal_overlap(parameter);
    const at::ScalarType type = at::toOpMathType(parameter.scalar_type());
    weight = parameter.is_non_overlapping_and_dense() ? parameter : parameter.clone();
    if (type == parameter.scalar_type()) {
      moments.master = Tensor();
      grad = laid_out_like(weight, parameter.grad(), type);
    } else {
      weight = moments.master = master_of(weight, moments.master, type);
    }
    for (size_t i = 0; i < (amsgrad ? 3U : 2U); ++i) {
      Tensor& average = moments.averages.at(i);
      average = laid_out_like(weight, average.defined() ? average : at::zeros_like(weight), type);
    }
    moments.step = moments.step.to(weight.device(), at::kFloat);
  }

  Tensor parameter;
  Moments moments;
  Tensor weight;  ///< What the op steps: the parameter, a dense copy of it, or its master.
  Tensor grad;    ///< With a master, its batch gives it memory and fills it.
};

/// One call of the fused op: parameters of one group, device and type.
template <class Options>
class Batch {
 public:
  explicit Batch(const Options& options) : options_(&options) {}

  [[nodiscard]] bool takes(const Options& options, const Tensor& parameter) const {
    const Tensor& first = updates_[0].parameter;
    return options_ == &options && first.device() == parameter.device() &&
           first.dtype() == parameter.dtype() &&
           (widened_ == 0 || widened_ + parameter.numel() <= kWidenedAtOnce);
  }

  void add(Update update) {
    if (update.moments.master.defined()) widened_ += padded_size(update.weight);
    updates_.push_back(std::move(update));
  }

  [[nodiscard]] const std::vector<Update>& updates() const { return updates_; }
  /// The elements that its widened gradients need.
  [[nodiscard]] int64_t widened() const { return widened_; }

  /// Makes the op's arguments. `scratch` may be shared with other batches, or be replaced.
  void prepare(Tensor& scratch, const Tensor& lr_factor, const Tensor& overflow) {
    const Tensor& first = updates_[0].weight;
    const bool widens = updates_[0].moments.master.defined();
    if (widens && !(scratch.defined() && scratch.numel() >= widened_ &&
                    scratch.device() == first.device() && scratch.dtype() == first.dtype())) {
      scratch = at::empty({widened_}, first.options());
    }
    int64_t offset = 0;
    for (Update& update : updates_) {
      if (widens) {
        update.grad = scratch.as_strided(update.weight.sizes(), update.weight.strides(), offset);
        offset += padded_size(update.weight);
      }
      weights_.push_back(as_real(update.weight));
      grads_.push_back(as_real(update.grad));
      for (size_t i = 0; i < (options_->amsgrad() ? 3U : 2U); ++i)
        averages_.at(i).push_back(as_real(update.moments.averages.at(i)));
      steps_.push_back(update.moments.step);
    }
    const auto floats = at::device(first.device()).dtype(at::kFloat);
    if (overflow.defined() && backend_of(first.device()).fused_adam_skips()) {
      skip_ = overflow.to(floats);
    } else if (overflow.defined()) {
      is_skipped_ = overflow.is_nonzero();  // The host has to wait for it.
    }
    increments_.assign(steps_.size(), skip_ ? 1 - *skip_ : at::ones({}, floats));
    if (lr_factor.defined()) {
      const at::ScalarType type = first.is_cpu() ? at::kDouble : at::kFloat;
      lr_ = (lr_factor * options_->lr()).to(first.device(), type);
    }
  }

  void run() const {
    if (is_skipped_) return;
    for (const Update& update : updates_) {
      if (update.moments.master.defined()) update.grad.copy_(update.parameter.grad());
    }
    at::_foreach_add_(steps_, increments_);
    lr_.defined() ? launch(lr_) : launch(options_->lr());
    for (const Update& update : updates_) {
      if (!update.parameter.is_same(update.weight)) update.parameter.copy_(update.weight);
      update.parameter.unsafeGetTensorImpl()->bump_version();  // The fused op does not.
    }
  }

 private:
  static int64_t padded_size(const Tensor& tensor) {
    return (tensor.numel() + kWidenedAlignment - 1) / kWidenedAlignment * kWidenedAlignment;
  }

  template <class Rate>
  void launch(const Rate& lr) const {
    const Options& o = *options_;
    const auto [beta1, beta2] = o.betas();
    if constexpr (std::is_same_v<Options, torch::optim::AdamWOptions>) {
      at::_fused_adamw_(weights_, grads_, averages_[0], averages_[1], averages_[2], steps_, lr,
                        beta1, beta2, o.weight_decay(), o.eps(), o.amsgrad(), /*maximize=*/false,
                        /*grad_scale=*/{}, skip_);
    } else {
      at::_fused_adam_(weights_, grads_, averages_[0], averages_[1], averages_[2], steps_, lr,
                       beta1, beta2, o.weight_decay(), o.eps(), o.amsgrad(), /*maximize=*/false,
                       /*grad_scale=*/{}, skip_);
    }
  }

  const Options* options_;
  std::vector<Update> updates_;
  int64_t widened_ = 0;
  std::vector<Tensor> weights_;
  std::vector<Tensor> grads_;
  std::array<std::vector<Tensor>, 3> averages_;
  std::vector<Tensor> steps_;
  std::vector<Tensor> increments_;
  std::optional<Tensor> skip_;  ///< Where the device decides.
  bool is_skipped_ = false;     ///< Where the host does.
  Tensor lr_;
};

template <class Options>
const Options& checked_options(const torch::optim::OptimizerParamGroup& group) {
  const auto* options = dynamic_cast<const Options*>(&group.options());
  TORCH_CHECK(options != nullptr, "fused Adam: a parameter group has another optimizer's options");
  const auto [beta1, beta2] = options->betas();
  TORCH_CHECK(options->lr() >= 0 && options->eps() >= 0 && options->weight_decay() >= 0,
              "fused Adam: lr is ", options->lr(), ", eps ", options->eps(), " and weight_decay ",
              options->weight_decay(), "; expected none below 0");
  TORCH_CHECK(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, "fused Adam: the betas are ",
              beta1, " and ", beta2, "; expected values from 0 up to, but not, 1");
  return *options;
}

}  // namespace

template <class Options>
FusedAdamBase<Options>::FusedAdamBase(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                                      const Options& defaults)
    : Optimizer(groups, std::make_unique<Options>(defaults)) {
  for (const auto& group : param_groups_) checked_options<Options>(group);
  drop_repeats(*this);
}

template <class Options>
Tensor FusedAdamBase<Options>::step(LossClosure closure) {
  Tensor loss;
  if (closure) {
    const at::AutoGradMode with_graph(true);
    loss = closure();
  }
  step_unless({});
  return loss;
}

template <class Options>
void FusedAdamBase<Options>::step_unless(const Tensor& overflow) {
  const at::NoGradGuard no_grad;
  drop_repeats(*this);  // A group may have been added.
  std::vector<Batch<Options>> batches;
  for (const auto& group : param_groups_) {
    const Options& options = checked_options<Options>(group);
    for (const Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      const auto found = state_.find(parameter.unsafeGetTensorImpl());
      Update update(parameter,
                    found == state_.end() ? Moments() : static_cast<Moments&>(*found->second),
                    options.amsgrad());
      auto batch = std::ranges::find_if(
          batches, [&](const auto& other) { return other.takes(options, parameter); });
      if (batch == batches.end()) batch = batches.emplace(batch, options);
      batch->add(std::move(update));
    }
  }
  // The largest first, so that its memory serves the others.
  std::ranges::stable_sort(batches, std::greater(), &Batch<Options>::widened);
  Tensor scratch;
  for (auto& batch : batches) batch.prepare(scratch, lr_factor_, overflow);

  for (const auto& batch : batches) {
    batch.run();
    for (const Update& update : batch.updates()) {
      void* const key = update.parameter.unsafeGetTensorImpl();
      auto& state = state_[key];
      if (!state) state = std::make_unique<Moments>(update.moments);
      static_cast<Moments&>(*state) = update.moments;
    }
  }
}

template <class Options>
void FusedAdamBase<Options>::save(OutputArchive& archive) const {
  FusedAdamBase without_repeats(param_groups_);
  for (const auto& [key, state] : state_) {
    // A first step that was skipped has left zeros, which act like no state.
    if (static_cast<const Moments&>(*state).step.template item<float>() > 0)
      without_repeats.state_[key] = state->clone();
  }
  torch::optim::serialize<Moments, Options>(archive, std::as_const(without_repeats));
}

template <class Options>
void FusedAdamBase<Options>::load(InputArchive& archive) {
  drop_repeats(*this);
  // LibTorch would keep the state of a parameter that the archive has none for.
  auto before = std::exchange(state_, {});
  auto put_back = c10::make_scope_exit([&] { state_ = std::move(before); });
  torch::optim::serialize<Moments, Options>(archive, *this);
  put_back.release();
}

template <class Options>
size_t FusedAdamBase<Options>::fingerprint() const {
  const auto address = [](const Tensor& t) { return t.defined() ? t.const_data_ptr() : nullptr; };
  size_t hash = c10::get_hash(address(lr_factor_));
  for (const auto& group : param_groups_) {
    const Options& o = checked_options<Options>(group);
    hash = c10::get_hash(hash, o.lr(), o.betas(), o.eps(), o.weight_decay(), o.amsgrad());
    for (const Tensor& parameter : group.params()) {
      hash = c10::get_hash(hash, address(parameter), parameter.requires_grad());
      const auto found = state_.find(parameter.unsafeGetTensorImpl());
      if (found == state_.end()) continue;
      const auto& moments = static_cast<const Moments&>(*found->second);
      hash = c10::get_hash(hash, address(moments.step), address(moments.master));
      for (const Tensor& average : moments.averages) hash = c10::get_hash(hash, address(average));
    }
  }
  return hash;
}

template class FusedAdamBase<torch::optim::AdamOptions>;
template class FusedAdamBase<torch::optim::AdamWOptions>;

}  // namespace hearth::detail
