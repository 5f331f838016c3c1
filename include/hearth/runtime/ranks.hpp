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

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int world_size() const = 0;

  /// Every rank's bytes, in the order of the ranks.
  virtual std::vector<std::string> gather(const std::string& bytes) = 0;

  /// Starts to add up a CPU tensor over the ranks, in place. The result waits for that.
  virtual std::function<void()> start_sum(const at::Tensor& values) = 0;

  /// This rank has left an exchange half done, so all its later ones must throw.
  virtual void fall_out_of_step() = 0;
};

/// One model, with a copy on each rank. `DistributedDataParallel` is one.
class HEARTH_API Replicas {
 public:
  virtual ~Replicas();

  /// The live wrapper of several ranks that holds any of `tensors`, or null.
  static Replicas* of(const std::vector<at::Tensor>& tensors);

  [[nodiscard]] virtual torch::nn::Module& module() const = 0;
  [[nodiscard]] virtual Ranks& ranks() const = 0;

  /// Adds the gradients of `loss`, if it is defined, and then averages all over the ranks.
  virtual void backward(const at::Tensor& loss) = 0;

  /// From now on treats these like the module's own parameters. It exchanges nothing: the ranks
  /// agree on new ones in `agree` or `backward`.
  virtual void adopt(const std::vector<at::Tensor>& tensors) = 0;

  /// Gives every rank the values that rank 0 has for what was adopted. All ranks call it.
  virtual void agree() = 0;

  /// Whether some rank trains a tensor that is not averaged. It is the same on all.
  [[nodiscard]] virtual bool has_local_tensors() const = 0;

 protected:
  /// Lets `of` find this.
  void announce();
  [[nodiscard]] virtual bool holds_any(const std::vector<at::Tensor>& tensors) const = 0;
};

}  // namespace hearth
