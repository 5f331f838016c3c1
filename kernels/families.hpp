// The families of kernels, and the back ends that each is written for.
//
// A family `name` declares its table of functions as `kernels::name::Kernels`. Its CPU source
// defines the constant `name_kernels`, and its GPU source the function `name_kernels()`. On a back
// end that lacks a family, the ops that need it fall back, and the others do not.
#pragma once

// clang-format off
#define HEARTH_KERNEL_FAMILIES(CPU_AND_GPU, CPU_ONLY, GPU_ONLY) \
  CPU_AND_GPU(aggregate) \
  CPU_AND_GPU(attention) \
  CPU_AND_GPU(cross_entropy) \
  GPU_ONLY(dual_gemm) \
  CPU_AND_GPU(ffn) \
  CPU_AND_GPU(gat) \
  CPU_AND_GPU(gat_scores) \
  CPU_AND_GPU(graph_attention) \
  CPU_AND_GPU(norm) \
  GPU_ONLY(planning) \
  CPU_ONLY(product) \
  CPU_AND_GPU(rotary)
// clang-format on

// Each of these applies the macro `EACH` to the name of each family that it covers.
#define HEARTH_SKIP_FAMILY(name)
#define HEARTH_ALL_FAMILIES(EACH) HEARTH_KERNEL_FAMILIES(EACH, EACH, EACH)
#define HEARTH_CPU_FAMILIES(EACH) HEARTH_KERNEL_FAMILIES(EACH, EACH, HEARTH_SKIP_FAMILY)
#define HEARTH_GPU_FAMILIES(EACH) HEARTH_KERNEL_FAMILIES(EACH, HEARTH_SKIP_FAMILY, EACH)
