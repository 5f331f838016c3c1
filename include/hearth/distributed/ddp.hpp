#pragma once

#include <hearth/distributed/process_group.hpp>

namespace torch::optim {
class Optimizer;
}

namespace hearth {

/// Says how `DistributedDataParallel` sends the gradients.
struct DistributedDataParallelOptions {
  /// Gradients travel in buckets of about this size, each as soon as backward has filled it.
  int64_t bucket_bytes = int64_t{25} << 20;
};

/// Keeps the copies of a module on all ranks alike, by averaging their gradients:
///
///     hearth::ProcessGroup group;
///     hearth::HardwareManager hw;
///     hw.prepare_model(*model);
///     hearth::DistributedDataParallel ddp(group, *model);
///     hearth::TrainStep step(hw, ddp, optimizer);
///
/// Call the module itself as before. A parameter that a rank did not use counts as zero there, and
/// one that no rank used gets no gradient. Parameters may be frozen and unfrozen at any time. While
/// this lives, every `TrainStep` and `backward_and_step` that trains the module averages through
/// it. The group and the module must outlive this.
class HEARTH_API DistributedDataParallel final : public Replicas {
 public:
  /// Gives every rank the parameters and buffers of rank 0. Throws on all ranks if their names,
  /// shapes or types differ. Afterwards, don't move the module.
  DistributedDataParallel(ProcessGroup& group, torch::nn::Module& module,
                          const DistributedDataParallelOptions& options = {});
  ~DistributedDataParallel() override;
  DistributedDataParallel(const DistributedDataParallel&) = delete;
  DistributedDataParallel& operator=(const DistributedDataParallel&) = delete;

  /// Returns this rank's module, which is the one that the constructor was given.
  [[nodiscard]] torch::nn::Module& module() const override { return module_; }

  /// For a loop without `TrainStep`: `loss.backward()`, and the mean over the ranks of all that has
  /// accumulated. A plain `loss.backward()` sends nothing. An undefined loss adds nothing.
  void backward(const at::Tensor& loss) override;

  /// For such a loop: treats what only the optimizer holds, such as a loss's own weight, like the
  /// module's parameters. All ranks call it. A `TrainStep` does this by itself.
  void include(const torch::optim::Optimizer& optimizer);

  /// Leaves a tensor from outside the module to each rank, such as its samples' latent codes. Call
  /// it before the `TrainStep` is made.
  void exclude(const at::Tensor& tensor);

  /// Gives every rank the buffers of rank 0 again, such as BatchNorm's statistics before a test.
  void broadcast_buffers();

 private:
  class Reducer;

  [[nodiscard]] Ranks& ranks() const override { return group_; }
  void adopt(const std::vector<at::Tensor>& tensors) override;
  void agree() override;
  [[nodiscard]] bool holds_any(const std::vector<at::Tensor>& tensors) const override;
  [[nodiscard]] bool has_local_tensors() const override { return any_local_; }
  void settle_adopted();
  void settle_trained();
  void broadcast(std::vector<at::Tensor> tensors);

  ProcessGroup& group_;
  torch::nn::Module& module_;
  DistributedDataParallelOptions options_;
  std::vector<at::Tensor> shared_;   // the same list on every rank
  std::vector<at::Tensor> adopted_;  // not yet agreed on
  std::vector<at::Tensor> local_;    // excluded, or unlike those of other ranks
  bool any_local_ = false;
  std::string trained_;  // this rank's flags for `shared_`, as last agreed on
  std::unique_ptr<Reducer> reducer_;
};

}  // namespace hearth
