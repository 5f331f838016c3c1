// All kernels of one build: an instruction set on the CPU, or a GPU back end.
#pragma once

#include "gat/params.hpp"
#include "platform/cpu/product.hpp"

namespace hearth::kernels {

struct KernelSet {
  const char* name;
  const gat::Kernels* gat;
  void (*multiply)(const cpu::Product<float>&) = nullptr;  ///< On the CPU alone.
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

}  // namespace hearth::kernels
