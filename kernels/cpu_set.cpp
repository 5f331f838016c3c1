// Collects the CPU kernels of one instruction set.
#include "kernel_set.hpp"
#include "platform/cpu/simd.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

#define HEARTH_DECLARE(family) extern const kernels::family::Kernels family##_kernels;
HEARTH_CPU_FAMILIES(HEARTH_DECLARE)

#define HEARTH_ENTRY(family) .family = &family##_kernels,
const KernelSet kKernels{.name = kIsaName, HEARTH_CPU_FAMILIES(HEARTH_ENTRY)};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
