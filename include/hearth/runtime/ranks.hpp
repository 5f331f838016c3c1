// What training needs to know of other processes. `hearth/distributed/` provides it.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <functional>
#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace hearth {

/// The processes of one job. `ProcessGroup` is one. All ranks make the same calls in the same
/// order.
class HEARTH_API Ranks {
 public:
  virtual ~Ranks() = default;

  /// Returns this process's number, from 0 to `world_size() - 1`.
  [[nodiscard]] virtual int rank() const = 0;
  /// Returns the number of processes in the job, on all hosts together.
  [[nodiscard]] virtual int world_size() const = 0;

  /// Returns every rank's bytes, in the order of the ranks.
  virtual std::vector<std::string> gather(const std::string& bytes) = 0;

  /// Starts to add up a CPU tensor over the ranks, in place. The result waits for that.
  virtual std::function<void()> start_sum(const at::Tensor& values) = 0;

  /// Declares that this rank has left an exchange half done, so that all its later ones throw.
  virtual void fall_out_of_step() = 0;
};

/// One model, with a copy on each rank. `DistributedDataParallel` is one.
class HEARTH_API Replicas {
 public:
  virtual ~Replicas();

  /// Returns the live wrapper of several ranks that holds any of `tensors`, or null.
  static Replicas* of(const std::vector<at::Tensor>& tensors);

  /// Returns this rank's copy of the model.
  [[nodiscard]] virtual torch::nn::Module& module() const = 0;
  /// Returns the processes that hold the copies.
  [[nodiscard]] virtual Ranks& ranks() const = 0;

  /// Adds the gradients of `loss`, if it is defined, and then averages all over the ranks.
  virtual void backward(const at::Tensor& loss) = 0;

  /// From now on treats these like the module's own parameters. It exchanges nothing: the ranks
  /// agree on new ones in `agree` or `backward`.
  virtual void adopt(const std::vector<at::Tensor>& tensors) = 0;

  /// Gives every rank the values that rank 0 has for what was adopted. All ranks call it.
  virtual void agree() = 0;

  /// Returns whether some rank trains a tensor that is not averaged. It is the same on all.
  [[nodiscard]] virtual bool has_local_tensors() const = 0;

 protected:
  /// Lets `of` find this.
  void announce();
  /// Tells `of` whether any of `tensors` belongs to this model.
  [[nodiscard]] virtual bool holds_any(const std::vector<at::Tensor>& tensors) const = 0;
};

}  // namespace hearth
