// The built-in back ends: the CPU, CUDA and ROCm, MPS, and any other device of LibTorch's.
#include "ops/backends.hpp"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/StringUtil.h>
#include <torch/version.h>

#include <atomic>

#include "ops/cpu_kernels.hpp"
#include "ops/first_use.hpp"
#include "ops/gpu.hpp"

namespace hearth::detail {
namespace {

class CpuBackend final : public DeviceBackend {
 public:
  /// Meta tensors take the CPU's path, on which they are given their shapes and nothing is run.
  [[nodiscard]] bool accepts(c10::Device device) const override {
    return device.is_cpu() || device.is_meta();
  }
  [[nodiscard]] Path kernel_path() const override { return Path::CpuKernel; }
  [[nodiscard]] const kernels::KernelSet* kernels() const override { return &cpu_kernels(); }
  void synchronize(c10::Device /*device*/) const override {}
  [[nodiscard]] std::optional<c10::Device> device_in_use() const override { return c10::kCPU; }
};

/// CUDA and ROCm, which LibTorch presents alike.
class GpuBackend final : public DeviceBackend {
 public:
  [[nodiscard]] bool accepts(c10::Device device) const override { return device.is_cuda(); }
  [[nodiscard]] Path kernel_path() const override { return Path::GpuKernel; }
  [[nodiscard]] const kernels::KernelSet* kernels() const override { return built_gpu_kernels(); }
  [[nodiscard]] bool has_streams() const override { return true; }
  [[nodiscard]] void* native_stream(c10::Device device) const override {
    return current_native_stream(device);
  }
  [[nodiscard]] bool is_capturing(c10::Device device) const override {
    return is_capturing_on(*stream(device));
  }

  void synchronize(c10::Device device) const override {
    at::accelerator::synchronizeDevice(device.index());
  }

  [[nodiscard]] std::optional<c10::Device> device_in_use() const override {
    if (!at::Context::hasCUDA()) return std::nullopt;
    const auto& cuda = at::detail::getCUDAHooks();
    const c10::DeviceIndex index = cuda.getCurrentDevice();
    if (!cuda.hasPrimaryContext(index)) return std::nullopt;
    return c10::Device(c10::kCUDA, index);
  }

 private:
  /// An older LibTorch cannot tell, and then the vendor's runtime is asked through the kernels.
  template <class Stream>
  [[nodiscard]] bool is_capturing_on(const Stream& current) const {
    if constexpr (requires { current.is_capturing(); }) {
      return current.is_capturing();
    } else {
      const c10::DeviceGuard guard(current.device());
      return kernels() != nullptr && kernels()->is_capturing(native_stream(current.device()));
    }
  }
};

class MpsBackend final : public DeviceBackend {
 public:
  [[nodiscard]] bool accepts(c10::Device device) const override { return device.is_mps(); }
  [[nodiscard]] bool has_float64() const override { return false; }
  [[nodiscard]] bool fused_adam_skips() const override {
    return std::pair{TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR} >= std::pair{2, 13};
  }
  void synchronize(c10::Device /*device*/) const override {
    at::detail::getMPSHooks().deviceSynchronize();
  }
  [[nodiscard]] std::optional<c10::Device> device_in_use() const override {
    if (!at::Context::hasMPS()) return std::nullopt;
    return c10::Device(c10::kMPS, 0);
  }
};

class OtherBackend final : public DeviceBackend {
 public:
  [[nodiscard]] bool accepts(c10::Device /*device*/) const override { return true; }
  void synchronize(c10::Device device) const override {
    at::accelerator::synchronizeDevice(device.index());
  }
};

const CpuBackend kCpuBackend;
const GpuBackend kGpuBackend;
const MpsBackend kMpsBackend;
const OtherBackend kOtherBackend;
constexpr std::array<const DeviceBackend*, 4> kBuiltIn{&kCpuBackend, &kGpuBackend, &kMpsBackend,
                                                       &kOtherBackend};
std::atomic<const DeviceBackend*> installed{nullptr};

/// The first back end for which `suits` holds, or null.
template <class F>
const DeviceBackend* find_backend(const F& suits) {
  if (const DeviceBackend* first = installed; first != nullptr && suits(*first)) return first;
  const auto found = std::ranges::find_if(kBuiltIn, [&](auto* each) { return suits(*each); });
  return found != kBuiltIn.end() ? *found : nullptr;
}

const DeviceBackend* backend_for(Path path, c10::Device device) {
  if (path != Path::CpuKernel && path != Path::GpuKernel) return nullptr;
  return find_backend([&](const DeviceBackend& each) {
    return each.accepts(device) && each.kernel_path() == path;
  });
}

/// The name of `family` if `set` lacks it, and otherwise null.
const char* name_if_lacking(const kernels::KernelSet& set, Family family) {
  switch (family) {
#define HEARTH_CASE(each) \
  case Family::each: return set.each == nullptr ? #each : nullptr;
    HEARTH_ALL_FAMILIES(HEARTH_CASE)
#undef HEARTH_CASE
  }
  return nullptr;
}

}  // namespace

std::optional<c10::Stream> DeviceBackend::stream(c10::Device device) const {
  if (!has_streams()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

const DeviceBackend& backend_of(c10::Device device) {
  return *find_backend([&](const DeviceBackend& each) { return each.accepts(device); });
}

std::vector<c10::Device> devices_in_use() {
  std::vector<c10::Device> devices;
  for (const DeviceBackend* backend : kBuiltIn) {
    if (const auto device = backend->device_in_use()) devices.push_back(*device);
  }
  return devices;
}

void install_backend(const DeviceBackend* backend) {
  installed = backend;
  forget_first_uses();
}

std::string missing_kernels(Path path, c10::Device device, const Families& families) {
  const DeviceBackend* backend = backend_for(path, device);
  if (backend == nullptr) {
    if (backend_of(device).kernel_path() == Path::Composite)
      return c10::str("Hearth has no kernels for ", device.type(), " devices");
    return c10::str("the ", to_string(path), " path has no kernel for tensors on ", device);
  }
  const kernels::KernelSet* set = backend->kernels();
  if (set == nullptr) return c10::str("this build has no ", to_string(path), " kernels");
  for (const Family family : families) {
    if (const char* name = name_if_lacking(*set, family))
      return c10::str("the ", set->name, " back end has no ", name, " kernels");
  }
  return {};
}

KernelLaunch::KernelLaunch(Path path, c10::Device device, const Families& families)
    : guard_(device), path_(path) {
  const std::string missing = missing_kernels(path, device, families);
  TORCH_CHECK(missing.empty(), "cannot launch a kernel, because ", missing);
  const DeviceBackend& backend = *backend_for(path, device);
  kernels_ = backend.kernels();
  stream_ = backend.native_stream(device);
}

const char* kernels_name(Path path, c10::Device device) {
  return backend_for(path, device)->kernels()->name;
}

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

}  // namespace hearth::detail
