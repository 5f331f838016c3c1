#include <hearth/device/log.hpp>
#include <hearth/distributed/process_group.hpp>
#include <unistd.h>

#include <fstream>

#include "device/affinity.hpp"
#include "device/probe.hpp"
#include "distributed/connection.hpp"
#include "runtime/memory.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth {
namespace {

/// Containers on different machines may share a name, but not a boot.
std::string host_identity() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return c10::str(name.data(), ' ', boot);
}

/// Binds the process if that is asked for, and finds with whom it shares the host.
LocalRanks settle_on_host(Ranks& ranks, std::optional<int> local_rank, bool bind) {
  const std::vector<std::string> hosts = ranks.gather(host_identity());
  const std::string& own = hosts[ranks.rank()];
  const auto count_before = [&](auto end) {
    return static_cast<int>(std::count(hosts.begin(), end, own));
  };
  LocalRanks local{local_rank.value_or(count_before(hosts.begin() + ranks.rank())),
                   count_before(hosts.end())};
  local.count = std::max(local.count, local.index + 1);
  if (bind) detail::bind_to_numa_node(local);
  const std::vector<std::string> cpus = ranks.gather(detail::allowed_cpu_list());
  for (size_t i = 0; i < hosts.size(); ++i) {
    if (std::cmp_not_equal(i, ranks.rank()) && hosts[i] == own &&
        detail::cpu_lists_overlap(cpus[i], cpus[ranks.rank()]))
      ++local.on_same_cores;
  }
  return local;
}

}  // namespace

ProcessGroup::ProcessGroup(const ProcessGroupOptions& options) {
  TORCH_CHECK(options.timeout.count() > 0, "ProcessGroup: the timeout must be above 0");
  const detail::Launch launch = detail::find_launch(options, detail::environment());
  if (launch.world_size == 1) {
    if (options.bind_to_numa) detail::bind_to_numa_node({});
    return;
  }
  TORCH_CHECK(!detail::any_manager_lives(),
              "ProcessGroup: make it before the HardwareManager, which must know the local rank");
  rank_ = launch.rank;
  world_size_ = launch.world_size;
  connection_ = std::make_unique<detail::Connection>(launch, options);
  const LocalRanks local = settle_on_host(*this, launch.local_rank, options.bind_to_numa);
  local_rank_ = local.index;
  detail::set_local_ranks(local);
  detail::set_log_rank(rank_);
}

ProcessGroup::~ProcessGroup() {
  if (!connection_) return;
  if (std::uncaught_exceptions() == exceptions_) connection_->leave();
  detail::set_local_ranks({});
  detail::set_log_rank(0);
}

c10d::ProcessGroup* ProcessGroup::native() const {
  return connection_ ? connection_->group.get() : nullptr;
}

void ProcessGroup::barrier() {
  std::vector<at::Tensor> nothing{at::zeros({1})};
  if (connection_)
    connection_->exchange("a barrier", [&] { native()->allreduce(nothing)->wait(); });
}

at::Tensor ProcessGroup::reduce(const at::Tensor& values, Reduce how) {
  TORCH_CHECK(values.defined() && values.layout() == at::kStrided && !values.is_complex(),
              "ProcessGroup: reduce takes a dense tensor of real numbers");
  const bool fractions = values.is_floating_point() || how == Reduce::Mean;
  std::vector<at::Tensor> wide{
      detail::packed(values).to(fractions ? at::kDouble : at::kLong, false, /*copy=*/true)};
  c10d::AllreduceOptions options;
  if (how == Reduce::Min) options.reduceOp = c10d::ReduceOp::MIN;
  if (how == Reduce::Max) options.reduceOp = c10d::ReduceOp::MAX;
  if (connection_) {
    connection_->exchange("a reduction", [&] { native()->allreduce(wide, options)->wait(); });
  }
  if (how == Reduce::Mean) wide[0] /= world_size_;
  const at::ScalarType type =
      values.is_floating_point() ? values.scalar_type() : (fractions ? at::kFloat : at::kLong);
  return wide[0].to(values.device(), type);
}

double ProcessGroup::reduce(double value, Reduce how) {
  return reduce(at::scalar_tensor(value, at::kDouble), how).item<double>();
}

double ProcessGroup::mean(double value, double samples) {
  const at::Tensor sums =
      reduce(at::tensor({samples > 0 ? value * samples : 0, samples}, at::kDouble), Reduce::Sum);
  return (sums[0] / sums[1]).item<double>();
}

std::function<void()> ProcessGroup::start_sum(const at::Tensor& values) {
  constexpr const char* kWhat = "a training step";
  if (!connection_) return [] {};
  std::vector<at::Tensor> tensors{values};
  c10::intrusive_ptr<c10d::Work> work;
  connection_->exchange(kWhat, [&] { work = native()->allreduce(tensors); });
  return [this, work] { connection_->exchange(kWhat, [&] { work->wait(); }); };
}

void ProcessGroup::fall_out_of_step() {
  if (connection_) connection_->give_up();
}

std::vector<std::string> ProcessGroup::gather(const std::string& bytes) {
  if (!connection_) return {bytes};
  const auto from_all = [&](const at::Tensor& own) {
    std::vector<at::Tensor> in{own};
    std::vector<std::vector<at::Tensor>> out{
        at::empty({world_size_, own.numel()}, own.options()).unbind()};
    connection_->exchange("an exchange", [&] { native()->allgather(out, in)->wait(); });
    return out[0];
  };
  const at::Tensor sizes = at::cat(from_all(at::full({1}, std::ssize(bytes), at::kLong)));
  std::string padded = bytes;
  padded.resize(sizes.max().item<int64_t>() + 1);
  std::vector<std::string> all;
  for (const at::Tensor& part : from_all(detail::tensor_of(padded))) {
    all.emplace_back(detail::bytes_of(part).substr(0, sizes[std::ssize(all)].item<int64_t>()));
  }
  return all;
}

}  // namespace hearth
