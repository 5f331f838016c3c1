#pragma once

#include <ATen/ops/block_diag.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <hearth/detail/export.hpp>
#include <hearth/nn/lora_config.hpp>
#include <hearth/ops/linear.hpp>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace hearth::nn {

/// Consecutive rows of a weight that make one projection, such as "k_proj" in packed queries, keys
/// and values.
struct LoRASlice {
  std::string name = {};  ///< It gets an adapter if `LoRAConfig::targets` holds this name.
  int64_t rows = 0;       ///< The number of its rows, which are the projection's output channels.
};

/// The low-rank adapters of one weight, which it does not own.
class HEARTH_API LoRAImpl : public torch::nn::Cloneable<LoRAImpl> {
 public:
  /// The two matrices that adapt one slice. As parameters they are called `name_a` and `name_b`.
  struct Adapter {
    std::string name;   ///< The name of its slice, such as "q_proj".
    int64_t first_row;  ///< Its slice starts at this row of the weight.
    at::Tensor a;  ///< A is [rank, inputs]. As in PEFT, it starts uniform within ±1 / sqrt(inputs).
    at::Tensor b;  ///< B is [rows, rank]. It starts at zero.
  };

  /// `slices` cover the weight's rows in order. Those that `config` targets get an adapter.
  LoRAImpl(int64_t inputs, std::vector<LoRASlice> slices, LoRAConfig config)
      : inputs_(inputs), slices_(std::move(slices)), config_(std::move(config)) {
    LoRAImpl::reset();
  }

  /// Returns `x weightᵀ + bias`, plus `scale * dropout(x) Aᵀ Bᵀ` in the channels of each adapter.
  /// The types of `x`, `weight` and `bias` are as for `mixed_linear`.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
    TORCH_CHECK(weight.defined() && weight.sizes() == at::IntArrayRef({outputs_, inputs_}),
                "LoRA: weight has shape ", weight.sizes(), "; expected [", outputs_, ", ", inputs_,
                "]");
    const at::Tensor b = (joined_b() * config_.scale()).to(x.scalar_type());
    return mixed_linear(x, weight, mixed_linear(low_rank(x), b, bias));
  }

  /// Returns what the adapter adds to its rows of the weight.
  [[nodiscard]] at::Tensor delta(const Adapter& adapter) const {
    const at::ScalarType type = c10::promoteTypes(adapter.a.scalar_type(), at::kFloat);
    // Autocast leaves an in-place product alone.
    return at::zeros({adapter.b.size(0), inputs_}, adapter.a.options().dtype(type))
        .addmm_(adapter.b.detach().to(type), adapter.a.detach().to(type), 0, config_.scale());
  }

  /// Registers new float32 adapters. Throws if the config is out of range, or targets no slice.
  void reset() override {
    check(config_);
    const double bound = 1 / std::sqrt(inputs_);
    adapters.clear();
    outputs_ = 0;
    for (const auto& [name, rows] : slices_) {
      if (config_.adapts(name)) {
        const at::Tensor a = at::empty({config_.rank, inputs_}, at::kFloat).uniform_(-bound, bound);
        const at::Tensor b = at::zeros({rows, config_.rank}, at::kFloat);
        adapters.push_back({name, outputs_, register_parameter(name + "_a", a),
                            register_parameter(name + "_b", b)});
      }
      outputs_ += rows;
    }
    TORCH_CHECK(!adapters.empty(), "LoRA: none of the weight's slices is a target");
  }

  /// Throws if a number is out of range.
  static void check(const LoRAConfig& config) {
    TORCH_CHECK(config.rank >= 1, "LoRA: rank is ", config.rank, "; expected at least 1");
    TORCH_CHECK(std::isfinite(config.alpha) && config.alpha > 0, "LoRA: alpha is ", config.alpha,
                "; expected a positive number");
    TORCH_CHECK(config.dropout >= 0 && config.dropout < 1, "LoRA: dropout is ", config.dropout,
                "; expected 0 or more, and less than 1");
  }

  /// Writes the module's name and rank, as `stream << module` shows them.
  void pretty_print(std::ostream& stream) const override {
    stream << "hearth::nn::LoRA(rank=" << config_.rank << ")";
  }

  /// There is one for each slice that is a target, in the order of the rows.
  std::vector<Adapter> adapters;

 private:
  /// `dropout(x) Aᵀ` of each adapter, side by side. As in PEFT, each drops its own elements.
  [[nodiscard]] at::Tensor low_rank(const at::Tensor& x) const {
    const bool drops = is_training() && config_.dropout > 0;
    std::vector<at::Tensor> parts;
    for (const Adapter& adapter : adapters) {
      const at::Tensor a = adapter.a.to(x.scalar_type());
      parts.push_back(drops ? mixed_linear(at::dropout(x, config_.dropout, /*train=*/true), a) : a);
    }
    return drops ? at::cat(parts, -1) : mixed_linear(x, at::cat(parts));
  }

  /// Each B along the diagonal, with rows of zeros for the slices that have no adapter.
  [[nodiscard]] at::Tensor joined_b() const {
    if (slices_.size() == 1) return adapters.front().b;
    std::vector<at::Tensor> blocks;
    for (const auto& [name, rows] : slices_) {
      const auto adapter = std::ranges::find(adapters, name, &Adapter::name);
      blocks.push_back(adapter != adapters.end() ? adapter->b
                                                 : adapters.front().b.new_empty({rows, 0}));
    }
    return at::block_diag(blocks);
  }

  int64_t inputs_;
  int64_t outputs_ = 0;
  std::vector<LoRASlice> slices_;
  LoRAConfig config_;
};

/// Holds a shared `LoRAImpl`, and takes the arguments of its constructors.
TORCH_MODULE(LoRA);

}  // namespace hearth::nn
