// All kernels of one build: an instruction set on the CPU, or a GPU back end.
#pragma once

#include "families.hpp"
#include "platform/scalar.hpp"

namespace hearth::kernels {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define HEARTH_DECLARE_TABLE(name) \
  namespace name {                 \
  struct Kernels;                  \
  }
HEARTH_ALL_FAMILIES(HEARTH_DECLARE_TABLE)
#undef HEARTH_DECLARE_TABLE

struct KernelSet {
  const char* name;

  // The table of each family, under the family's name. It is null if this build lacks the family.
#define HEARTH_TABLE(name) const kernels::name::Kernels* name = nullptr;
  HEARTH_ALL_FAMILIES(HEARTH_TABLE)
#undef HEARTH_TABLE

  // On a GPU alone.
  bool (*is_capturing)(void* stream) = nullptr;
  /// `out` = (a bᵀ) c through the MMA tiles, for `operands` = [a, b, c], all 16 x 16.
  void (*probe_tile)(DType dtype, bool tf32, const void* operands, float* out,
                     void* stream) = nullptr;
};
// NOLINTEND(bugprone-macro-parentheses)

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
