#pragma once

#include <hearth/runtime/detail/replicas.hpp>

#include <chrono>
#include <memory>
#include <optional>

namespace c10d {
class ProcessGroup;
}

namespace hearth {

namespace detail {
class Connection;
}

/// Says how the processes of a job find each other. What is left unset comes from torchrun's
/// variables, or else from mpirun's or Slurm's.
struct ProcessGroupOptions {
  std::optional<int> rank = {};        ///< This process's number, from 0 to `world_size - 1`.
  std::optional<int> world_size = {};  ///< The number of processes, on all hosts together.
  /// Without a launcher that says, it is this rank's place among those on its host.
  std::optional<int> local_rank = {};
  /// Where the ranks meet. Rank 0 listens on this address alone.
  std::optional<std::string> address = {};
  /// The TCP port at `address`. Without a launcher that says, it is 29500.
  std::optional<int> port = {};
  /// How long a rank waits for the others, at the start and in each exchange.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// Confines this process to the processors of one NUMA node: its GPU's, or else an even share.
  bool bind_to_numa = false;
  /// Whether gradients on a GPU go through NCCL or RCCL, which need one GPU for each rank.
  bool nccl = true;
};

/// How `ProcessGroup::reduce` combines the ranks' values, element by element.
enum class Reduce : std::uint8_t {
  Sum,   ///< They are added up.
  Mean,  ///< Their sum is divided by the number of ranks.
  Min,   ///< The least is taken.
  Max    ///< The greatest is taken.
};

/// The processes of one job. Make it first, so that the `HardwareManager` takes this rank's GPU and
/// its share of the host. Started without a launcher, it is a group of one and opens nothing.
///
/// All ranks must make the same calls in the same order. If one dies or hangs, the others throw
/// `c10::DistError` within the timeout. While it lives, only rank 0 logs below `LogLevel::Warning`.
class HEARTH_API ProcessGroup final : public Ranks {
 public:
  /// Waits for all ranks.
  explicit ProcessGroup(const ProcessGroupOptions& options = {});
  /// Waits a few seconds for the others to finish, unless an exception is on its way.
  ~ProcessGroup() override;
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;

  /// Returns this process's number, from 0 to `world_size() - 1`.
  [[nodiscard]] int rank() const override { return rank_; }
  /// Returns the number of processes in the job, which is 1 without a launcher.
  [[nodiscard]] int world_size() const override { return world_size_; }
  /// Returns this process's number among those on its host, which chooses its GPU.
  [[nodiscard]] int local_rank() const { return local_rank_; }
  /// Returns whether this is rank 0, which should be the one that prints and writes files.
  [[nodiscard]] bool is_main() const { return rank_ == 0; }

  /// Waits until every rank has called it.
  void barrier();

  /// Combines a metric over the ranks, through the host. The result is on the device of `values`.
  [[nodiscard]] at::Tensor reduce(const at::Tensor& values, Reduce how);
  /// Combines one number from each rank. All ranks get the result.
  [[nodiscard]] double reduce(double value, Reduce how);

  /// Returns the mean over all samples, from each rank's mean and its number of samples, which may
  /// be 0.
  [[nodiscard]] double mean(double value, double samples);

  /// Returns LibTorch's group, for other collectives. Null in a group of one.
  [[nodiscard]] c10d::ProcessGroup* native() const;

 private:
  friend class DistributedDataParallel;

  std::vector<std::string> gather(const std::string& bytes) override;
  std::function<void()> start_sum(const at::Tensor& values) override;
  void fall_out_of_step() override;

  int rank_ = 0;
  int world_size_ = 1;
  int local_rank_ = 0;
  int exceptions_ = std::uncaught_exceptions();
  std::unique_ptr<detail::Connection> connection_;
};

}  // namespace hearth
