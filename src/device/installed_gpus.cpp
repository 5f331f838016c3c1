#include "device/installed_gpus.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <fstream>

namespace hearth::detail {
namespace {

constexpr std::string_view kNvidiaVendor = "0x10de";
constexpr std::string_view kAmdVendor = "0x1002";
constexpr std::string_view kDisplayClass = "0x03";
constexpr std::string_view kAcceleratorClass = "0x12";  // such as the MI300X

std::string first_word_of(const std::filesystem::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

}  // namespace

std::vector<InstalledGpu> read_installed_gpus(const std::filesystem::path& root) {
  namespace fs = std::filesystem;
  std::vector<InstalledGpu> cards;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(root / "sys/bus/pci/devices", absent)) {
    const fs::path& device = entry.path();
    const std::string vendor = first_word_of(device / "vendor");
    if (vendor != kNvidiaVendor && vendor != kAmdVendor) continue;
    const std::string kind = first_word_of(device / "class");
    if (!kind.starts_with(kDisplayClass) && !kind.starts_with(kAcceleratorClass)) continue;
    cards.push_back({vendor == kNvidiaVendor ? Backend::Cuda : Backend::Rocm,
                     device.filename().string(),
                     fs::read_symlink(device / "driver", absent).filename().string()});
  }
  std::ranges::sort(cards, {}, &InstalledGpu::pci_address);
  return cards;
}

std::string visibility_filters(const HardwareInfo& hardware) {
  std::vector<std::string> filters;
  for (const auto& [name, value] : hardware.environment) {
    const bool read_by_rocm =
        name.starts_with("HIP_") || name.starts_with("ROCR_") || name == "GPU_DEVICE_ORDINAL";
    if (name == "CUDA_VISIBLE_DEVICES" ||
        (read_by_rocm && hardware.libtorch.backend == Backend::Rocm)) {
      filters.push_back(c10::str(name, "=\"", value, '"'));
    }
  }
  return c10::Join(" and ", filters) +
         (filters.size() > 1 ? "; these stack, each numbering only what the last one left" : "");
}

std::string why_unused(const HardwareInfo& hardware, const InstalledGpu& card) {
  const auto is_this_card = [&](const AcceleratorInfo& usable) {
    return usable.pci_address == card.pci_address;
  };
  if (std::ranges::any_of(hardware.accelerators, is_this_card)) return {};

  std::vector<std::string> causes;
  const std::string_view driver = card.backend == Backend::Cuda ? "nvidia" : "amdgpu";
  if (card.driver != driver) {
    causes.push_back(c10::str("it needs the ", driver, " driver, and has ",
                              card.driver.empty() ? "none" : card.driver));
  }
  if (card.backend != hardware.libtorch.backend) {
    causes.push_back(c10::str("it needs Hearth built with a LibTorch for ", to_string(card.backend),
                              ", and this one is for ", to_string(hardware.libtorch.backend)));
  }
  if (!causes.empty()) return c10::Join("; ", causes);
  if (const std::string filters = visibility_filters(hardware); !filters.empty()) {
    return "it may be hidden by " + filters;
  }
  return "LibTorch does not find it: the driver may be too old for this LibTorch, or this process "
         "may lack access to the card";
}

}  // namespace hearth::detail
