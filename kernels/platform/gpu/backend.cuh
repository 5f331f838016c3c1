// Picks the back end. Each one defines the same primitives in the namespace
// hearth::kernels::gpu::HEARTH_GPU, where the kernels live too:
//
//   kBackendName, kBuildsTf32           whether any card of this back end multiplies TF32
//   kArchitecture, kWave                right in device code only
//   thread_index(), barrier()
//   scheduling_barrier()                keeps the compiler from moving instructions past it
//   force_compute(x)                    makes it compute x before the next scheduling barrier
//   no_hoist(x)                         x; what follows from it is not hoisted out of a branch
//   wave_uniform(x)                     x, which the compiler learns is the same in all lanes
//   load_uniform(from)                  for one address in all lanes, which no block writes
//   shuffle(bits, lane, width)          `bits` of lane `lane` in this lane's group of `width`
//   shuffle_wave<Width>(bits, lane)     the same, called by the whole wave, as are the next two
//   shuffle_xor(bits, bit)              `bits` of the lane whose index differs in `bit`
//   any_lane(condition)
//   note_load, note_store               tell the emulator of an access
//   to_float(Half), to_half, to_bfloat16, to_pair<T>, to_tf32, fast_exp2
//   join_halves(first, second, which)   the low (0) or high (1) halves of two words, as one
//   mma_instruction<T>(a, b, acc)       acc += a b, in the native instruction's lane layout
//   load_matrices<Transposed>(row)      ldmatrix, with MmaSync
//   begin_copy, commit_copies, wait_for_copies    cp.async, where the architecture has it
//
// And on the host, for the current device:
//
//   wave_width(), architecture(), is_capturing(stream)
//   launch_blocks(kernel, first, count, threads, shared_bytes, stream)
//
// Include gpu.cuh and not this file.
#pragma once

#include "platform/gpu/architecture.cuh"

#if defined(__HIP__)
#include "platform/gpu/hip.cuh"
#elif defined(__CUDACC__)
#include "platform/gpu/cuda.cuh"
#else
#include HEARTH_GPU_BACKEND  // The tests' emulator.
#endif
