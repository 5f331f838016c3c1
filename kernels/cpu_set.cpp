// Collects the CPU kernels of one instruction set.
#include "kernel_set.hpp"
#include "platform/cpu/multiply.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

extern const gat::Kernels kGat;
extern const attention::Kernels kAttention;

const KernelSet kKernels{kIsaName, &kGat, &kAttention, multiply<float>};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
