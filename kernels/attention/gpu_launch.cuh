// The passes, each compiled in a file of its own so that they build side by side.
#pragma once

#include "attention/params.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {

using namespace kernels::attention;

int64_t forward_scratch_size(const Problem& p);
void forward(const Problem& p, const Forward& f, void* stream);

int64_t backward_scratch_size(const Problem& p);
void backward(const Problem& p, const Backward& g, void* stream);

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
