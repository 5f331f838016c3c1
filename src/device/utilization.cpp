// Cards are matched by PCI address: these libraries ignore *_VISIBLE_DEVICES, so their indices
// differ from LibTorch's. Every function returns 0 for success.
#include <dlfcn.h>
#include <hearth/device/detail/utilization.hpp>

#include <array>

#include "device/text.hpp"

namespace hearth::detail {
namespace {

class Library {
 public:
  /// Opens the first of `names` that exists, and keeps it for the rest of the process.
  Library(std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (handle_ == nullptr) handle_ = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    }
  }

  template <class... Arguments>
  bool call(const char* name, Arguments... arguments) const {
    void* symbol = handle_ != nullptr ? dlsym(handle_, name) : nullptr;
    return symbol != nullptr && reinterpret_cast<int (*)(Arguments...)>(symbol)(arguments...) == 0;
  }

 private:
  void* handle_ = nullptr;
};

std::optional<double> from_nvml(const std::string& pci_address) {
  static const Library nvml{"libnvidia-ml.so.1"};
  static const bool started = nvml.call("nvmlInit_v2");
  void* card = nullptr;
  struct {
    unsigned gpu;
    unsigned memory;
  } percent{};
  if (started && nvml.call("nvmlDeviceGetHandleByPciBusId_v2", pci_address.c_str(), &card) &&
      nvml.call("nvmlDeviceGetUtilizationRates", card, &percent)) {
    return percent.gpu / 100.0;
  }
  return std::nullopt;
}

std::optional<double> from_rocm_smi(const std::string& pci_address) {
  static const Library smi{"librocm_smi64.so", "librocm_smi64.so.1", "librocm_smi64.so.7",
                           "/opt/rocm/lib/librocm_smi64.so"};
  static const bool started = smi.call("rsmi_init", uint64_t{0});
  uint32_t count = 0;
  if (!started || !smi.call("rsmi_num_monitor_devices", &count)) return std::nullopt;
  for (uint32_t index = 0; index < count; ++index) {
    uint64_t id = 0;  // domain << 32 | partition << 28 | bus << 8 | device << 3 | function
    if (!smi.call("rsmi_dev_pci_id_get", index, &id)) continue;
    const std::string address = format_pci_address(id >> 32, (id >> 8) & 0xffU, (id >> 3) & 0x1fU);
    uint32_t percent = 0;
    if (pci_address == address && smi.call("rsmi_dev_busy_percent_get", index, &percent)) {
      return percent / 100.0;
    }
  }
  return std::nullopt;
}

/// ROCm SMI's successor, which PyTorch's wheels after ROCm 7.2 use in its place.
std::optional<double> from_amd_smi(const std::string& pci_address) {
  constexpr uint64_t kInitGpus = 1U << 1;
  static const Library smi{"libamd_smi.so", "libamd_smi.so.26", "libamd_smi.so.25",
                           "/opt/rocm/lib/libamd_smi.so"};
  static const bool started = smi.call("amdsmi_init", kInitGpus);
  uint64_t domain = 0;
  uint64_t bus = 0;
  uint64_t device = 0;
  char colon = 0;
  std::istringstream(pci_address) >> std::hex >> domain >> colon >> bus >> colon >> device;
  void* card = nullptr;
  struct {
    uint32_t graphics;
    std::array<uint32_t, 15> others;
  } percent{};
  // A card that cannot tell gives the largest value of 16 or 32 bits.
  if (started &&
      smi.call("amdsmi_get_processor_handle_from_bdf", domain << 16 | bus << 8 | device << 3,
               &card) &&
      smi.call("amdsmi_get_gpu_activity", card, &percent) && percent.graphics <= 100) {
    return percent.graphics / 100.0;
  }
  return std::nullopt;
}

}  // namespace

std::optional<double> gpu_utilization(const AcceleratorInfo& card) {
  if (card.backend == Backend::Cuda) return from_nvml(card.pci_address);
  if (card.backend != Backend::Rocm) return std::nullopt;
  const std::optional<double> share = from_rocm_smi(card.pci_address);
  return share ? share : from_amd_smi(card.pci_address);
}

}  // namespace hearth::detail
