// The emulator as a back end of kernels/platform/gpu/backend.cuh. The build gives its namespace
// (HEARTH_GPU), wave width (HEARTH_EMULATED_WAVE) and architecture (HEARTH_EMULATED_ARCHITECTURE).
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <bit>
#include <cmath>

#include "emulator/copies.hpp"
#include "emulator/instructions.hpp"
#include "emulator/machine.hpp"
#include "emulator/traffic.hpp"

#define HEARTH_DEVICE inline
#define HEARTH_UNROLL
#define HEARTH_NO_UNROLL
#define HEARTH_QUOTE_(name) #name
#define HEARTH_QUOTE(name) HEARTH_QUOTE_(name)

namespace hearth::kernels::gpu::HEARTH_GPU {

inline constexpr const char* kBackendName = HEARTH_QUOTE(HEARTH_GPU);
inline constexpr int kWave = HEARTH_EMULATED_WAVE;
inline constexpr Architecture kArchitecture = Architecture::HEARTH_EMULATED_ARCHITECTURE;
inline constexpr bool kBuildsTf32 = abilities(kArchitecture).tf32;

using emulator::barrier;
using emulator::thread_index;

inline void note_load(const void* address, int bytes) {
  emulator::note_access(emulator::Access::Load, address, bytes);
}
inline void note_store(const void* address, int bytes) {
  emulator::note_access(emulator::Access::Store, address, bytes);
}

inline uint32_t shuffle(uint32_t bits, int lane, int width) {
  if (width > kWave || lane < 0 || lane >= width)
    emulator::fail("a shuffle reaches outside its wave or group");
  struct Exchange {
    uint32_t given;
    int source;
    uint32_t taken;
  } mine{bits, lane, 0};
  emulator::rendezvous(width, &mine, [](void* const* all, int count) {
    for (int l = 0; l < count; ++l) {
      auto& exchange = *static_cast<Exchange*>(all[l]);
      exchange.taken = static_cast<Exchange*>(all[exchange.source])->given;
    }
  });
  return mine.taken;
}

template <int Width>
uint32_t shuffle_wave(uint32_t bits, int lane) {
  if (lane < 0 || lane >= Width) emulator::fail("a shuffle reaches outside its wave or group");
  return shuffle(bits, (thread_index() % kWave & -Width) + lane, kWave);
}

inline uint32_t shuffle_xor(uint32_t bits, int bit) {
  return shuffle(bits, thread_index() % kWave ^ bit, kWave);
}

inline bool any_lane(bool condition) {
  emulator::rendezvous(kWave, &condition, [](void* const* all, int count) {
    bool any = false;
    for (int l = 0; l < count; ++l) any = any || *static_cast<bool*>(all[l]);
    for (int l = 0; l < count; ++l) *static_cast<bool*>(all[l]) = any;
  });
  return condition;
}

inline float to_float(Half x) { return c10::Half(x.bits, c10::Half::from_bits()); }
inline Half to_half(float x) { return {c10::Half(x).x}; }
inline BFloat16 to_bfloat16(float x) { return {c10::BFloat16(x).x}; }
inline float fast_exp2(float x) { return std::exp2(x); }

inline uint32_t join_halves(uint32_t first, uint32_t second, int which) {
  return which == 0 ? (first & 0xffffU) | second << 16 : first >> 16 | (second & 0xffff0000U);
}

template <class T>
uint32_t to_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Half>)
    return join_halves(to_half(low).bits, to_half(high).bits, 0);
  return join_halves(to_bfloat16(low).bits, to_bfloat16(high).bits, 0);
}

inline uint32_t to_tf32(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return std::isfinite(x) ? (bits + 0x1000U) & emulator::kTf32Bits : bits;
}

template <class T, int NA, int NB>
void mma_instruction(const Words<NA>& a, const Words<NB>& b, float* acc) {
  static_assert(unit_for<T>(kArchitecture) != MatrixUnit::None);
  emulator::MatrixRegisters mine{a.values, b.values, acc};
  emulator::rendezvous(kWave, &mine, [](void* const* all, int /*count*/) {
    emulator::run_matrix_instruction(kArchitecture, emulator::format_of(T{}), all);
  });
}

/// ldmatrix.x4: register j of lane l holds elements 2 (l % 4) and the next of row l / 4 of matrix
/// j.
template <bool Transposed>
Words<4> load_matrices(const void* row) {
  if (!emulator::is_shared(row, 16) || reinterpret_cast<uintptr_t>(row) % 16 != 0) {
    emulator::fail("ldmatrix needs a 16-byte aligned address in shared memory");
  }
  emulator::note_access(emulator::Access::LoadMatrices, row, 16);
  struct Load {
    const uint16_t* row;
    Pack<uint16_t, 8> result;
  } mine{static_cast<const uint16_t*>(row), {}};
  emulator::rendezvous(kWave, &mine, [](void* const* all, int /*count*/) {
    for (int lane = 0; lane < kWave; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int down = lane / 4;
        const int across = lane % 4 * 2 + i % 2;
        const uint16_t* line =
            static_cast<Load*>(all[i / 2 * 8 + (Transposed ? across : down)])->row;
        static_cast<Load*>(all[lane])->result[i] = line[Transposed ? down : across];
      }
    }
  });
  return std::bit_cast<Words<4>>(mine.result);
}

inline void begin_copy(void* to, const void* from, bool inside) {
  if (inside) note_load(from, emulator::PendingCopies::kBytes);
  note_store(to, emulator::PendingCopies::kBytes);
  emulator::PendingCopies::of_this_thread().begin(to, inside ? from : nullptr);
}
inline void commit_copies() { emulator::PendingCopies::of_this_thread().commit(); }
inline void wait_for_copies() { emulator::PendingCopies::of_this_thread().wait(); }

inline void force_compute(float& /*x*/) {}
inline void scheduling_barrier() {}
inline int load_uniform(const int32_t* from) { return *from; }
inline int no_hoist(int x) { return x; }
inline int wave_uniform(int x) { return x; }
inline Architecture architecture() { return kArchitecture; }
inline int wave_width() { return kWave; }
inline bool is_capturing(void* /*stream*/) { return emulator::options().capturing; }

template <class Kernel>
void launch_blocks(Kernel kernel, int64_t first, int count, int threads, int shared_bytes,
                   void* /*stream*/) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096);
  emulator::run_blocks(
      [&](int64_t block, void* shared) {
        emulator::PendingCopies copies;
        kernel(block, *static_cast<typename Kernel::Shared*>(shared));
        copies.expect_none();
      },
      first, count, threads, shared_bytes);
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
