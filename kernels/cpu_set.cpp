// Collects the CPU kernels of one instruction set.
#include "kernel_set.hpp"
#include "platform/cpu/multiply.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

extern const gat::Kernels kGat;
extern const attention::Kernels kAttention;
extern const ffn::Kernels kFfn;

const KernelSet kKernels{kIsaName, &kGat, &kAttention, &kFfn, multiply<float>};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
