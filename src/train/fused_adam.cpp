#include <c10/util/hash.h>
#include <hearth/train/fused_adam.hpp>

namespace hearth::detail {
namespace {

using at::Tensor;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

/// Saved under the keys of LibTorch's own Adam, so either optimizer loads what the other saved.
struct Moments : torch::optim::OptimizerCloneableParamState<Moments> {
  void serialize(InputArchive& archive) override {
    c10::IValue value;
    archive.read("step", value);
    step = at::scalar_tensor(value.toInt(), at::kFloat);
    for (size_t i = 0; i < kKeys.size(); ++i) {
      if (archive.try_read(kKeys.at(i), value)) averages.at(i) = value.toTensor();
    }
    TORCH_CHECK(averages[0].defined() && averages[1].defined(), "this is not Adam's state");
  }

  void serialize(OutputArchive& archive) const override {
    archive.write("step", c10::IValue(step.item<int64_t>()));
    for (size_t i = 0; i < kKeys.size(); ++i) {
      if (averages.at(i).defined()) archive.write(kKeys.at(i), c10::IValue(averages.at(i)));
    }
  }

  static constexpr std::array kKeys{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  Tensor step = at::zeros({}, at::kFloat);
  std::array<Tensor, 3> averages;
};

/// The fused op walks all its tensors in memory order, and does not check that the orders agree.
Tensor laid_out_like(const Tensor& weight, const Tensor& tensor) {
  TORCH_CHECK(tensor.sizes() == weight.sizes(),
              "fused Adam: a gradient or saved average has shape ", tensor.sizes(),
              ", but its parameter ", weight.sizes());
  const bool same = tensor.strides() == weight.strides() && tensor.dtype() == weight.dtype() &&
                    tensor.device() == weight.device();
  return same ? tensor
              : at::empty_strided(weight.sizes(), weight.strides(), weight.options()).copy_(tensor);
}

Tensor as_real(const Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

/// The arguments of one call of the fused op, all of one device and type.
struct Batch {
  void add(const Tensor& parameter, Moments& moments, bool amsgrad) {
    const Tensor weight = parameter.is_non_overlapping_and_dense() ? parameter : parameter.clone();
    originals.emplace_back(parameter, weight);
    weights.push_back(as_real(weight));
    grads.push_back(as_real(laid_out_like(weight, parameter.grad())));
    for (size_t i = 0; i < (amsgrad ? 3U : 2U); ++i) {
      Tensor& average = moments.averages.at(i);
      average = laid_out_like(weight, average.defined() ? average : at::zeros_like(weight));
      averages.at(i).push_back(as_real(average));
    }
    if (moments.step.device() != weight.device()) moments.step = moments.step.to(weight.device());
    steps.push_back(moments.step);
  }

  template <class Options>
  void run(const Options& options, const Tensor& lr_factor, const Tensor& overflow) const {
    const c10::Device device = weights[0].device();
    std::optional<Tensor> skip;
    if (overflow.defined()) {
      skip = overflow.to(device);
      at::_foreach_add_(steps, std::vector(steps.size(), 1 - *skip));
    } else {
      at::_foreach_add_(steps, 1);
    }
    const auto launch = [&](const auto& lr) {
      const auto [beta1, beta2] = options.betas();
      if constexpr (std::is_same_v<Options, torch::optim::AdamWOptions>) {
        at::_fused_adamw_(weights, grads, averages[0], averages[1], averages[2], steps, lr, beta1,
                          beta2, options.weight_decay(), options.eps(), options.amsgrad(),
                          /*maximize=*/false, /*grad_scale=*/{}, skip);
      } else {
        at::_fused_adam_(weights, grads, averages[0], averages[1], averages[2], steps, lr, beta1,
                         beta2, options.weight_decay(), options.eps(), options.amsgrad(),
                         /*maximize=*/false, /*grad_scale=*/{}, skip);
      }
    };
    if (lr_factor.defined()) {
      launch((lr_factor * options.lr()).to(device, device.is_cpu() ? at::kDouble : at::kFloat));
    } else {
      launch(options.lr());
    }
    for (const auto& [parameter, weight] : originals) {
      if (!parameter.is_same(weight)) parameter.copy_(weight);
      parameter.unsafeGetTensorImpl()->bump_version();  // The fused op does not.
    }
  }

  std::vector<std::pair<Tensor, Tensor>> originals;
  std::vector<Tensor> weights;
  std::vector<Tensor> grads;
  std::array<std::vector<Tensor>, 3> averages;
  std::vector<Tensor> steps;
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
  // Everything is allocated and checked before any weight changes.
  std::vector<std::pair<const Options*, Batch>> batches;
  for (const auto& group : param_groups_) {
    const Options& options = checked_options<Options>(group);
    for (const Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      TORCH_CHECK(parameter.grad().layout() == at::kStrided,
                  "fused Adam: a gradient is sparse; use SGD or Adagrad for that parameter");
      void* const key = parameter.unsafeGetTensorImpl();
      auto& moments = state_[key];
      if (!moments) moments = std::make_unique<Moments>();
      auto batch = std::ranges::find_if(batches, [&](const auto& other) {
        const Tensor& first = other.second.originals[0].first;
        return other.first == &options && first.device() == parameter.device() &&
               first.dtype() == parameter.dtype();
      });
      if (batch == batches.end()) batch = batches.emplace(batch, &options, Batch());
      batch->second.add(parameter, static_cast<Moments&>(*moments), options.amsgrad());
    }
  }
  for (const auto& [options, batch] : batches) batch.run(*options, lr_factor_, overflow);
}

template <class Options>
void FusedAdamBase<Options>::save(OutputArchive& archive) const {
  torch::optim::serialize<Moments, Options>(archive, *this);
}

template <class Options>
void FusedAdamBase<Options>::load(InputArchive& archive) {
  torch::optim::serialize<Moments, Options>(archive, *this);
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
      hash = c10::get_hash(hash, address(moments.step));
      for (const Tensor& average : moments.averages) hash = c10::get_hash(hash, address(average));
    }
  }
  return hash;
}

template class FusedAdamBase<torch::optim::AdamOptions>;
template class FusedAdamBase<torch::optim::AdamWOptions>;

}  // namespace hearth::detail
