// All kernels of one build: an instruction set on the CPU, or a GPU back end.
#pragma once

#include "attention/params.hpp"
#include "ffn/params.hpp"
#include "gat/params.hpp"
#include "platform/cpu/product.hpp"

namespace hearth::kernels {

namespace planning {
struct Kernels;  // attention/plan_params.hpp
}

struct KernelSet {
  const char* name;
  const gat::Kernels* gat;
  const attention::Kernels* attention;
  const ffn::Kernels* ffn;

  // On the CPU alone.
  void (*multiply)(const cpu::Product<float>&) = nullptr;

  // On a GPU alone.
  bool (*is_capturing)(void* stream) = nullptr;
  /// `out` = (a bᵀ) c through the tile product, for `operands` = [a, b, c], all 16 x 16.
  void (*probe_tile)(DType dtype, bool tf32, const void* operands, float* out,
                     void* stream) = nullptr;
  const planning::Kernels* planning = nullptr;
};

namespace cpu {
namespace baseline {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}
}  // namespace cpu

namespace gpu::device {
const KernelSet& kernel_set();
}

}  // namespace hearth::kernels
