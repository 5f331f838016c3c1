// What this processor can run.
#pragma once

#include <c10/core/ScalarType.h>

#include "kernel_set.hpp"

namespace hearth::detail {

/// The build of the CPU kernels that is in use.
const kernels::KernelSet& cpu_kernels();

/// Whether this CPU has matrix units for a type. LibTorch uses those, and the kernels don't.
bool cpu_has_matrix_units(at::ScalarType dtype);

/// Whether LibTorch's float32 GEMM is well below this processor's peak, as MKL's is on AMD's.
bool cpu_blas_is_slow();

}  // namespace hearth::detail
