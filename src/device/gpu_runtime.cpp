// Device properties from the CUDA or HIP runtime, which LibTorch has no neutral call for.
#include "device/probe.hpp"
#include "device/text.hpp"

#if defined(HEARTH_WITH_CUDA)
#include <cuda_runtime_api.h>
#elif defined(HEARTH_WITH_HIP)
#include <hip/hip_runtime_api.h>
#endif

namespace hearth::detail {

std::optional<AcceleratorInfo> describe_gpu([[maybe_unused]] int index) {
#if defined(HEARTH_WITH_CUDA) || defined(HEARTH_WITH_HIP)
#ifdef HEARTH_WITH_CUDA
  cudaDeviceProp card{};
  if (cudaGetDeviceProperties(&card, index) != cudaSuccess) return std::nullopt;
  const Backend backend = Backend::Cuda;
  const std::string architecture = "sm_" + std::to_string(card.major * 10 + card.minor);
#else
  hipDeviceProp_t card{};
  if (hipGetDeviceProperties(&card, index) != hipSuccess) return std::nullopt;
  const Backend backend = Backend::Rocm;
  const std::string target = card.gcnArchName;  // Such as "gfx942:sramecc+:xnack-".
  const std::string architecture = target.substr(0, target.find(':'));
#endif
  return AcceleratorInfo{
      .backend = backend,
      .index = index,
      .name = card.name,
      .architecture = architecture,
      .memory_bytes = card.totalGlobalMem,
      .wave_width = card.warpSize,
      .integrated = card.integrated != 0,
      .pci_address = format_pci_address(card.pciDomainID, card.pciBusID, card.pciDeviceID)};
#else
  return std::nullopt;
#endif
}

}  // namespace hearth::detail
