#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <hearth/device/detail/utilization.hpp>
#include <hearth/device/report.hpp>
#include <hearth/ops/checkpoint.hpp>
#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/runtime/detail/gradients.hpp>
#include <hearth/runtime/hardware_manager.hpp>
#include <hearth/runtime/ranks.hpp>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cstdlib>
#include <mutex>

#include "device/request.hpp"
#include "runtime/memory.hpp"
#include "runtime/trained.hpp"
#include "runtime/window.hpp"

namespace hearth {
namespace {

std::atomic<int> living_managers = 0;

void apply_interop_threads(int count) {
  if (count == static_cast<int>(at::get_num_interop_threads())) return;
  try {
    at::set_num_interop_threads(count);
  } catch (const c10::Error&) {
    TORCH_CHECK(false, "interop_threads cannot become ", count, ": LibTorch fixed it at ",
                at::get_num_interop_threads(), " when it was first set or used");
  }
}

void apply_switches(const Settings& settings) {
  at::Context& context = at::globalContext();
  if (settings.tf32.applicable) {
    context.setAllowTF32CuBLAS(settings.tf32.value);
    context.setAllowTF32CuDNN(settings.tf32.value);
  }
  if (settings.cudnn_benchmark.applicable)
    context.setBenchmarkCuDNN(settings.cudnn_benchmark.value);
  if (settings.onednn.applicable) context.setUserEnabledMkldnn(settings.onednn.value);
  if (settings.flash_attention.applicable) context.setSDPUseFlash(settings.flash_attention.value);
  const bool deterministic = settings.deterministic.value;
  if (deterministic != context.deterministicAlgorithms()) {
    context.setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
    context.setDeterministicCuDNN(deterministic);
    context.setDeterministicMkldnn(deterministic);
  }
  // cuBLAS repeats its results across streams only with workspaces of a fixed size.
  if (deterministic && settings.device.value.is_cuda()) {
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  }
}

/// Returns whether any module took it. Inside one that did, more checkpoints would only cost time.
bool checkpoint_outermost(torch::nn::Module& module) {
  if (auto* block = dynamic_cast<Checkpointable*>(&module)) {
    block->set_checkpointing(true);
    return true;
  }
  bool any = false;
  for (const auto& child : module.children()) any |= checkpoint_outermost(*child);
  return any;
}

std::unique_ptr<detail::DeviceMemory> memory_of(c10::Device device) {
  if (device.is_cuda()) return detail::gpu_memory(device.index());
  return device.is_mps() ? detail::mps_memory() : detail::cpu_memory();
}

uint64_t total_memory(const HardwareInfo& hardware, c10::Device device) {
  for (const AcceleratorInfo& card : hardware.accelerators) {
    if (card.device() == device) return card.memory_bytes;
  }
  return hardware.cpu.memory_bytes;
}

}  // namespace

/// A living manager's claim on the process.
struct HardwareManager::Lease {
  struct Registry {
    std::recursive_mutex mutex;
    std::vector<const Lease*> leases;
  };

  static Registry& registry() {
    static auto* const all = new Registry;  // Never destroyed: a manager may be static too.
    return *all;
  }

  static HardwareConfig with_earlier_requests(HardwareConfig config) {
    for (const Lease* lease : registry().leases | std::views::reverse) {
      detail::keep_requests(config, lease->config, lease->settings);
    }
    return config;
  }

  /// The smallest budget on this device, or 0.
  [[nodiscard]] uint64_t shared_budget() const {
    const std::scoped_lock lock(registry().mutex);
    uint64_t smallest = 0;
    for (const Lease* lease : registry().leases) {
      if (lease->device != device || lease->budget == 0) continue;
      if (smallest == 0 || lease->budget < smallest) smallest = lease->budget;
    }
    return smallest;
  }

  void apply_to_memory() const {
    if (budget > 0) memory->set_limit(shared_budget(), total);
    if (!device.is_cpu()) return;
    const auto& leases = registry().leases;
    const auto latest = std::find_if(leases.rbegin(), leases.rend(),
                                     [](const Lease* lease) { return lease->device.is_cpu(); });
    detail::set_cpu_memory_reuse(latest != leases.rend() && (*latest)->reuse);
  }

  HardwareConfig config;
  Settings settings;
  c10::Device device;
  uint64_t budget;
  uint64_t total;
  bool reuse;
  std::unique_ptr<detail::DeviceMemory> memory;
};

HardwareManager::HardwareManager(const HardwareConfig& config) {
  const std::scoped_lock lock(Lease::registry().mutex);
  hardware_ = probe_hardware();
  settings_ = decide_settings(hardware_, Lease::with_earlier_requests(config));
  scaler_ = GradScaler({.enabled = settings_.loss_scaling.value});
  apply_interop_threads(settings_.interop_threads.value);

  if (config.log_level) set_log_level(*config.log_level);
  at::set_num_threads(settings_.threads.value);
  if (at::get_num_threads() != settings_.threads.value) {
    settings_.threads = {at::get_num_threads(), "LibTorch's thread pool has already started"};
    settings_.warnings.push_back("threads could not change: " + settings_.threads.reason);
  }
  apply_switches(settings_);
  if (detail::has_streams(device())) at::accelerator::setDeviceIndex(device().index());

  for (const std::string& warning : settings_.warnings) detail::log(LogLevel::Warning, warning);
  detail::log(LogLevel::Info, c10::str("using ", device(), " in ", to_string(precision()), " with ",
                                       settings_.threads.value, " CPU thread(s)"));
  detail::log(LogLevel::Debug, "\n" + hardware_report(hardware_, settings_));

  lease_ = std::make_unique<Lease>(Lease{config, settings_, device(), settings_.memory_budget.value,
                                         total_memory(hardware_, device()),
                                         settings_.memory_efficient.value, memory_of(device())});
  Lease::registry().leases.push_back(lease_.get());
  try {
    lease_->apply_to_memory();
  } catch (...) {
    Lease::registry().leases.pop_back();
    throw;
  }
  ++living_managers;
}

bool detail::any_manager_lives() { return living_managers > 0; }

HardwareManager::~HardwareManager() {
  --living_managers;
  try {
    const std::scoped_lock lock(Lease::registry().mutex);
    std::erase(Lease::registry().leases, lease_.get());
    lease_->apply_to_memory();
  } catch (const std::exception& error) {  // The GPU's runtime may have shut down first.
    detail::log(LogLevel::Debug, error.what());
  }
}

void HardwareManager::prepare_model(torch::nn::Module& model) const {
  placement().place_model(model);
  if (settings_.gradient_checkpointing.value && !checkpoint_outermost(model)) {
    detail::log(LogLevel::Warning,
                "gradient_checkpointing changes nothing in " + model.name() +
                    ": none of its modules is one of Hearth's or derives from Checkpointable");
  }
}

StepOutcome HardwareManager::backward_and_step(const at::Tensor& loss,
                                               torch::optim::Optimizer& optimizer) {
  detail::check_loss(loss);
  const std::vector<at::Tensor> held = detail::held_by(optimizer);
  detail::Window window(held, {});
  const detail::Window::Call call(window, held, {});
  const auto close = c10::make_scope_exit([&] { window.close({}); });
  StepOutcome stepped;
  try {
    if (Replicas* replicas = Replicas::of(held)) {
      replicas->adopt(held);
      replicas->backward(scaler_.scale(loss));
    } else {
      detail::backward(scaler_.scale(loss));
    }
    stepped = scaler_.step(optimizer);
  } catch (...) {
    optimizer.zero_grad();
    scaler_.abandon_step();
    throw;
  }
  optimizer.zero_grad();
  scaler_.update();
  return stepped;
}

MemoryStats HardwareManager::memory_stats() const {
  MemoryStats stats = lease_->memory->stats();
  const uint64_t budget = lease_->shared_budget();
  stats.limit = budget > 0 ? budget : lease_->total;
  return stats;
}

void HardwareManager::reset_peak_memory() const { lease_->memory->reset_peak(); }

void HardwareManager::clear_cache() const { lease_->memory->clear_cache(); }

void HardwareManager::synchronize() const { detail::backend_of(device()).synchronize(device()); }

std::optional<double> HardwareManager::utilization() const {
  for (const AcceleratorInfo& card : hardware_.accelerators) {
    if (card.device() == device()) return detail::gpu_utilization(card);
  }
  return std::nullopt;
}

}  // namespace hearth
