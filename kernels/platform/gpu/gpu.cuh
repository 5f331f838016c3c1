// What a GPU kernel is written against, the same for CUDA, HIP and the emulator.
//
// A wave is the threads that run in step: a warp of 32 on NVIDIA, and a wavefront of 32 or 64 on
// AMD. A lane is one thread of a wave. A pack is a few neighbouring elements that a lane moves in
// one load or store.
//
// A kernel is a struct that holds its parameters:
//
//   struct Scale : FlatKernel {          // or its own Shared and threads(wave)
//     float* data; int64_t count;
//     HEARTH_DEVICE void operator()(int64_t block, Shared&) const { ... }
//   };
//   launch(Scale{{}, data, count}, blocks, stream);
#pragma once

#include <stdexcept>
#include <type_traits>

#include "platform/gpu/backend.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU {

inline constexpr Abilities kAbilities = abilities(kArchitecture);
inline constexpr float kLog2E = 1.44269504088896340736F;

/// Runs `blocks` blocks on the current device. Throws std::runtime_error if the launch fails.
/// This form is for a kernel whose shared memory depends on the architecture.
template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, int shared_bytes, void* stream) {
  constexpr int64_t kMaxBlocks = 1 << 21;  // HIP counts a launch's threads in 32 bits.
  for (int64_t first = 0; first < blocks; first += kMaxBlocks) {
    launch_blocks(kernel, first, static_cast<int>(min(blocks - first, kMaxBlocks)),
                  Kernel::threads(wave_width()), shared_bytes, stream);
  }
}

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, void* stream) {
  using Shared = typename Kernel::Shared;
  static_assert(sizeof(Shared) <= Abilities{}.shared_bytes && alignof(Shared) <= 16);
  launch(kernel, blocks, std::is_empty_v<Shared> ? 0 : sizeof(Shared), stream);
}

/// A kernel whose threads are numbered through the whole launch, and share no memory.
struct FlatKernel {
  static constexpr int kThreads = 256;
  struct Shared {};
  HEARTH_INLINE static constexpr int threads(int /*wave*/) { return kThreads; }
  HEARTH_DEVICE static int64_t thread_in(int64_t block) {
    return block * kThreads + thread_index();
  }
};

/// Runs at least `threads` threads of a `FlatKernel`.
template <class Kernel>
void launch_threads(const Kernel& kernel, int64_t threads, void* stream) {
  launch(kernel, ceil_div<int64_t>(threads, FlatKernel::kThreads), stream);
}

/// Calls `body(T{})` with the storage type of `dtype`.
template <class F>
void with_type(DType dtype, const F& body) {
  switch (dtype) {
    case DType::Float32: return body(float{});
    case DType::Float16: return body(Half{});
    case DType::BFloat16: return body(BFloat16{});
    default: throw std::runtime_error("the GPU kernels do not take float64");
  }
}

/// The same for MMA kernels, with `Tf32` for float32 where that is allowed and the card has it.
template <class F>
void with_tile_type(DType dtype, bool allow_tf32, const F& body) {
  if constexpr (kBuildsTf32) {
    if (dtype == DType::Float32 && allow_tf32 && abilities(architecture()).tf32)
      return body(Tf32{});
  }
  with_type(dtype, body);
}

/// False for a TF32 kernel on a card that never launches it, where its body can be left out.
template <class T>
inline constexpr bool kRunsHere = !std::is_same_v<T, Tf32> || kAbilities.tf32;

HEARTH_DEVICE int lane_index() { return thread_index() % kWave; }
HEARTH_DEVICE int wave_index() { return thread_index() / kWave; }

/// Unflattens an index, fastest dimension first: returns the coordinate in a dimension of `size`,
/// and leaves in `index` the index into the slower dimensions.
HEARTH_DEVICE int pop_coordinate(int64_t& index, int size) {
  const auto coordinate = static_cast<int>(index % size);
  index /= size;
  return coordinate;
}

template <class To, class From>
HEARTH_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

HEARTH_DEVICE float to_float(float x) { return x; }
HEARTH_DEVICE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

/// Rounds to nearest even.
template <class T>
HEARTH_DEVICE T from_float(float x) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(x);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(x);
  } else {
    return x;
  }
}

HEARTH_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

/// `fast_exp` as an argument.
struct FastExp {
  HEARTH_DEVICE float operator()(float x) const { return fast_exp(x); }
};

/// The elements of `T` in one 16-byte load.
template <class T>
inline constexpr int kPackSize = 16 / sizeof(T);

/// Calls `body(T{}, n)`, where a thread moves `n` elements at once along rows of `width`: 16 bytes
/// where that divides them, or else one element.
template <class F>
void with_packs(DType dtype, int64_t width, const F& body) {
  with_type(dtype, [&]<class T>(T type) {
    if (width % kPackSize<T> == 0) return body(type, std::integral_constant<int, kPackSize<T>>{});
    body(type, std::integral_constant<int, 1>{});
  });
}

/// `from` must be aligned as `Pack<T, N>` is.
template <int N, class T>
HEARTH_DEVICE Pack<T, N> load_pack(const T* from) {
  note_load(from, sizeof(Pack<T, N>));
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <class T, int N>
HEARTH_DEVICE void store_pack(T* to, const Pack<T, N>& pack) {
  note_store(to, sizeof(pack));
  // As one integer, since nvcc often cuts the store of a struct into one for each element.
  using Wide __attribute__((may_alias)) = __uint128_t;
  using Long __attribute__((may_alias)) = uint64_t;
  if constexpr (sizeof(pack) % sizeof(Wide) == 0) {
    const auto longs = bit_cast<Pack<uint64_t, sizeof(pack) / sizeof(uint64_t)>>(pack);
    HEARTH_UNROLL
    for (int i = 0; i < static_cast<int>(sizeof(pack) / sizeof(Wide)); ++i)
      reinterpret_cast<Wide*>(to)[i] = __uint128_t{longs[2 * i + 1]} << 64 | longs[2 * i];
  } else if constexpr (sizeof(pack) == sizeof(Long)) {
    *reinterpret_cast<Long*>(to) = bit_cast<uint64_t>(pack);
  } else {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  }
}

template <class T, int N>
HEARTH_DEVICE Pack<float, N> to_floats(const Pack<T, N>& pack) {
  Pack<float, N> floats;
  HEARTH_UNROLL
  for (int i = 0; i < N; ++i) floats[i] = to_float(pack[i]);
  return floats;
}

template <int N, class T>
HEARTH_DEVICE Pack<float, N> load_floats(const T* from) {
  return to_floats(load_pack<N>(from));
}

template <class T, int N>
HEARTH_DEVICE void store_floats(T* to, const Pack<float, N>& floats, float scale = 1) {
  Pack<T, N> pack;
  HEARTH_UNROLL
  for (int i = 0; i < N; ++i) pack[i] = from_float<T>(floats[i] * scale);
  store_pack(to, pack);
}

template <int N>
HEARTH_DEVICE float dot(const Pack<float, N>& a, const Pack<float, N>& b) {
  float total = 0;
  HEARTH_UNROLL
  for (int i = 0; i < N; ++i) total += a[i] * b[i];
  return total;
}

/// `width` neighbouring lanes, a power of two up to the wave. All of them must make each call, but
/// the groups of a wave are free to take different branches.
struct LaneGroup {
  int width = kWave;

  /// This lane's index in its group.
  [[nodiscard]] HEARTH_DEVICE int rank() const { return thread_index() & (width - 1); }

  /// The `value` of the lane with that rank.
  [[nodiscard]] HEARTH_DEVICE float from(int source, float value) const {
    return bit_cast<float>(shuffle(bit_cast<uint32_t>(value), source, width));
  }

  /// Over the lanes whose ranks differ only in `bits`; by default all. Each gets the same result.
  [[nodiscard]] HEARTH_DEVICE float sum(float value, int bits = kWave - 1) const {
    HEARTH_UNROLL
    for (int bit = 1; bit < kWave; bit *= 2) {
      if (bit < width && (bits & bit) != 0) value += from(rank() ^ bit, value);
    }
    return value;
  }

  [[nodiscard]] HEARTH_DEVICE float max(float value, int bits = kWave - 1) const {
    HEARTH_UNROLL
    for (int bit = 1; bit < kWave; bit *= 2) {
      if (bit < width && (bits & bit) != 0) value = kernels::max(value, from(rank() ^ bit, value));
    }
    return value;
  }
};

/// A `LaneGroup` whose calls the whole wave makes together, which is cheaper on NVIDIA.
template <int Width = kWave>
struct WaveGroup {
  static constexpr int width = Width;  // NOLINT(readability-identifier-naming): as in LaneGroup.

  [[nodiscard]] HEARTH_DEVICE static int rank() { return thread_index() & (Width - 1); }

  [[nodiscard]] HEARTH_DEVICE static float from(int source, float value) {
    return bit_cast<float>(shuffle_wave<Width>(bit_cast<uint32_t>(value), source));
  }

  /// The `value` of the lane whose rank differs in `bit`.
  [[nodiscard]] HEARTH_DEVICE static float from_xor(int bit, float value) {
    return bit_cast<float>(shuffle_xor(bit_cast<uint32_t>(value), bit));
  }

  [[nodiscard]] HEARTH_DEVICE static float sum(float value, int bits = kWave - 1) {
    HEARTH_UNROLL
    for (int bit = 1; bit < Width; bit *= 2) {
      if ((bits & bit) != 0) value += from_xor(bit, value);
    }
    return value;
  }

  [[nodiscard]] HEARTH_DEVICE static float max(float value, int bits = kWave - 1) {
    HEARTH_UNROLL
    for (int bit = 1; bit < Width; bit *= 2) {
      if ((bits & bit) != 0) value = kernels::max(value, from_xor(bit, value));
    }
    return value;
  }
};

/// The narrowest lane group with a lane for each of `items`, or else the current device's wave.
inline int group_width_for(int64_t items) {
  const int wave = wave_width();
  int width = 1;
  while (width < items && width < wave) width *= 2;
  return width;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
