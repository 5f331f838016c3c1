#include "distributed/connection.hpp"

#include <ATen/Context.h>
#include <hearth/device/log.hpp>

#include <thread>

#include "distributed/backends.hpp"

namespace hearth::detail {

Connection::Connection(const Launch& launch, const ProcessGroupOptions& options)
    : launch_(launch), timeout_(options.timeout), meeting_(meet(launch, options.timeout)) {
  using Type = c10d::ProcessGroup::BackendType;
  exchange("connecting", [&] {
    group = c10::make_intrusive<c10d::ProcessGroup>(meeting_.store, launch.rank, launch.world_size);
    const auto gloo = make_gloo(meeting_, launch, timeout_);
    group->setBackend(c10::kCPU, Type::GLOO, gloo);
    group->setDefaultBackend(Type::GLOO);
    if (!at::Context::hasCUDA()) return;
    // NCCL connects on its first use, on the GPU that is used then.
    if (const auto nccl = options.nccl ? make_nccl(meeting_, launch, timeout_) : nullptr) {
      group->setBackend(c10::kCUDA, Type::NCCL, nccl);
      return;
    }
    if (options.nccl) log(LogLevel::Warning, "this build lacks NCCL, so gradients go through Gloo");
    group->setBackend(c10::kCUDA, Type::GLOO, gloo);
  });
}

void Connection::exchange(const char* what, const std::function<void()>& work) {
  const auto who = [&] {
    return c10::str("rank ", launch_.rank, " of ", launch_.world_size, ": ", what);
  };
  TORCH_CHECK_WITH(DistError, !failed_, who(),
                   " cannot start, since an earlier error left the ranks out of step");
  failed_ = true;
  try {
    work();
  } catch (const std::exception& error) {
    const std::string cause = error.what();
    const bool lost = dynamic_cast<const c10::DistError*>(&error) != nullptr ||
                      cause.find("gloo/") != std::string::npos;  // Its messages name their file.
    if (!lost) throw;
    TORCH_CHECK_WITH(DistError, false, who(),
                     " failed: another rank has died, or has not answered within ",
                     std::chrono::duration<double>(timeout_).count(), " s\n", cause);
  }
  failed_ = false;
}

void Connection::leave() noexcept {
  if (failed_) return;
  try {
    using Clock = std::chrono::steady_clock;
    const auto patience = std::min<std::chrono::milliseconds>(timeout_, std::chrono::seconds(10));
    const auto deadline = Clock::now() + patience;
    c10d::Store& store = *meeting_.store;
    store.setTimeout(patience);
    const auto await = [&](const char* key) {
      while (store.add(key, 0) < launch_.world_size && Clock::now() < deadline) {
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
    };
    store.add("done", 1);
    await("done");
    group->shutdown();
    store.add("gone", 1);
    if (launch_.hosts_store) await("gone");
  } catch (const std::exception& error) {  // Rank 0 did not wait for this one.
    log(LogLevel::Debug, error.what());
  }
}

}  // namespace hearth::detail
