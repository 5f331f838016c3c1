// The emulator as a back end of kernels/platform/gpu/backend.cuh. The build gives its namespace
// (HEARTH_GPU), wave width (HEARTH_EMULATED_WAVE) and matrix unit (HEARTH_EMULATED_UNIT).
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <bit>
#include <cmath>

#include "emulator/instructions.hpp"
#include "emulator/machine.hpp"
#include "emulator/traffic.hpp"

#define HEARTH_DEVICE inline
#define HEARTH_UNROLL
#define HEARTH_QUOTE_(name) #name
#define HEARTH_QUOTE(name) HEARTH_QUOTE_(name)

namespace hearth::kernels::gpu::HEARTH_GPU {

inline constexpr const char* kBackendName = HEARTH_QUOTE(HEARTH_GPU);
inline constexpr int kWave = HEARTH_EMULATED_WAVE;
inline constexpr MatrixUnit kMatrixUnit = MatrixUnit::HEARTH_EMULATED_UNIT;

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

inline uint32_t shuffle_across(uint32_t bits, int bit) {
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

template <class T, int NA, int NB>
void matrix_multiply(const Pack<T, NA>& a, const Pack<T, NB>& b, float* sum) {
  constexpr int kSums = kMatrixUnit == MatrixUnit::MmaSync ? 4 : 256 / kWave;
  struct Registers {
    const T* a;
    const T* b;
    float* sum;
  } mine{a.values, b.values, sum};
  emulator::rendezvous(kWave, &mine, [](void* const* all, int /*count*/) {
    float matrices[2][16][16] = {};
    for (int lane = 0; lane < kWave; ++lane) {
      const auto& registers = *static_cast<Registers*>(all[lane]);
      for (int i = 0; i < NA + NB; ++i) {
        const bool left = i < NA;
        const auto [row, column] =
            emulator::entry_of(kMatrixUnit, left ? 'A' : 'B', lane, left ? i : i - NA);
        const T element = left ? registers.a[i] : registers.b[i - NA];
        const float value = std::is_same_v<T, Half>
                                ? to_float(Half{element.bits})
                                : std::bit_cast<float>(uint32_t{element.bits} << 16);
        float& entry = matrices[left ? 0 : 1][row][column];
        if (kMatrixUnit == MatrixUnit::WmmaRdna3 && lane >= 16 &&
            std::bit_cast<uint32_t>(entry) != std::bit_cast<uint32_t>(value)) {
          emulator::fail("the two halves of a wave must hold the same WMMA operands");
        }
        entry = value;
      }
    }
    for (int lane = 0; lane < kWave; ++lane) {
      for (int i = 0; i < kSums; ++i) {
        const auto [m, n] = emulator::entry_of(kMatrixUnit, 'D', lane, i);
        float total = 0;
        for (int k = 0; k < 16; ++k) total += matrices[0][m][k] * matrices[1][k][n];
        static_cast<Registers*>(all[lane])->sum[i] += total;
      }
    }
  });
}

/// ldmatrix.x4: register j of lane l holds elements 2 (l % 4) and the next of row l / 4 of matrix
/// j.
template <bool Transposed, class T>
Pack<T, 8> load_matrices(const T* row) {
  if (!emulator::is_shared(row, 16) || reinterpret_cast<uintptr_t>(row) % 16 != 0) {
    emulator::fail("ldmatrix needs a 16-byte aligned address in shared memory");
  }
  emulator::note_access(emulator::Access::LoadMatrices, row, 16);
  struct Load {
    const T* row;
    Pack<T, 8> result;
  } mine{row, {}};
  emulator::rendezvous(kWave, &mine, [](void* const* all, int /*count*/) {
    for (int lane = 0; lane < kWave; ++lane) {
      for (int i = 0; i < 8; ++i) {
        const int down = lane / 4;
        const int across = lane % 4 * 2 + i % 2;
        const T* line = static_cast<Load*>(all[i / 2 * 8 + (Transposed ? across : down)])->row;
        static_cast<Load*>(all[lane])->result[i] = line[Transposed ? down : across];
      }
    }
  });
  return mine.result;
}

inline void schedule_apart() {}
inline int wave_width() { return kWave; }
inline bool is_capturing(void* /*stream*/) { return emulator::options().capturing; }

template <class Kernel>
void launch_blocks(Kernel kernel, int64_t first, int count, int threads, int shared_bytes,
                   void* /*stream*/) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096);
  emulator::run_blocks(
      [&](int64_t block, void* shared) {
        kernel(block, *static_cast<typename Kernel::Shared*>(shared));
      },
      first, count, threads, shared_bytes);
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
