#pragma once

#include <hearth/distributed/process_group.hpp>

namespace hearth {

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
/// one that no rank used gets no gradient. The group and the module must outlive this.
class HEARTH_API DistributedDataParallel final : public detail::Replicas {
 public:
  /// Gives every rank the parameters and buffers of rank 0. Throws on all ranks if their names,
  /// shapes or types differ. Afterwards, don't move the module or change what is frozen.
  DistributedDataParallel(ProcessGroup& group, torch::nn::Module& module,
                          const DistributedDataParallelOptions& options = {});
  ~DistributedDataParallel() override;
  DistributedDataParallel(const DistributedDataParallel&) = delete;
  DistributedDataParallel& operator=(const DistributedDataParallel&) = delete;

  [[nodiscard]] torch::nn::Module& module() const override { return module_; }

  /// For a loop without `TrainStep`: `loss.backward()`, and the mean over the ranks of all that has
  /// accumulated. A plain `loss.backward()` sends nothing. An undefined loss adds nothing.
  void backward(const at::Tensor& loss) override;

  /// Gives every rank the buffers of rank 0 again, such as BatchNorm's statistics before a test.
  void broadcast_buffers();

 private:
  class Reducer;

  [[nodiscard]] detail::Ranks& ranks() const override { return group_; }
  void broadcast(std::vector<at::Tensor> tensors);

  ProcessGroup& group_;
  torch::nn::Module& module_;
  std::unique_ptr<Reducer> reducer_;
};

}  // namespace hearth
