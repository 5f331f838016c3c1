// Picks the back end. Each one defines the same primitives in the namespace
// hearth::kernels::gpu::HEARTH_GPU, where the kernels live too:
//
//   kBackendName, kWave, kMatrixUnit    the last two are right in device code only
//   thread_index(), barrier()
//   schedule_apart()                    keeps the compiler from moving instructions past it
//   shuffle(bits, lane, width)          `bits` of lane `lane` in this lane's group of `width`
//   to_float(Half), to_half(float), to_bfloat16(float), fast_exp2(float)
//   matrix_multiply(a, b, sum)          the native instruction, on its own lane layout
//   load_matrices<Transposed>(row)      ldmatrix, with MmaSync
//   wave_width(), is_capturing(stream)  on the host, for the current device
//   launch_blocks(kernel, first, count, threads, shared_bytes, stream)
//
// Include gpu.cuh and not this file.
#pragma once

#include "platform/gpu/layouts.cuh"

#if defined(__HIP__)
#include "platform/gpu/hip.cuh"
#elif defined(__CUDACC__)
#include "platform/gpu/cuda.cuh"
#else
#include HEARTH_GPU_BACKEND  // The tests' emulator.
#endif
