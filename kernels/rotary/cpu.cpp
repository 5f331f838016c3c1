// The rotary embedding for one instruction set. params.hpp has the mathematics. A task is a run of
// tokens. A token's sines and cosines are computed once, and serve all of its heads.
#include "platform/cpu/for_each_row.hpp"
#include "platform/cpu/simd.hpp"
#include "rotary/params.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

constexpr int64_t kPairsPerTable = 64;

/// The rotations of up to `kPairsPerTable` pairs.
template <class A>
struct RotationTable {
  RotationTable(const A* frequencies, int64_t pairs, A position) : count(pairs) {
    for (int64_t i = 0; i < count; ++i) {
      const A angle = position * frequencies[i];
      if constexpr (std::is_same_v<A, double>) {
        cos[i] = __builtin_cos(angle);
        sin[i] = __builtin_sin(angle);
      } else {
        const rotary::Rotation<float> rotation = rotary::rotation_by(angle);
        cos[i] = rotation.cos;
        sin[i] = rotation.sin;
      }
    }
  }

  int64_t count;
  A cos[kPairsPerTable];
  A sin[kPairsPerTable];
};

template <class T, class A>
void turn_halves(const RotationTable<A>& table, const T* x, T* out, int64_t distance) {
  for_each_vector<A>(table.count, [&](int64_t i, auto n) {
    const auto a = load<n>(x + i);
    const auto b = load<n>(x + distance + i);
    const auto cos = load<n>(table.cos + i);
    const auto sin = load<n>(table.sin + i);
    store(out + i, a * cos - b * sin);
    store(out + distance + i, b * cos + a * sin);
  });
}

template <class T, class A>
void turn_neighbors(const RotationTable<A>& table, const T* x, T* out) {
  A row[2 * kPairsPerTable];
  for_each_vector<A>(2 * table.count, [&](int64_t c, auto n) { store(row + c, load<n>(x + c)); });
  for (int64_t i = 0; i < table.count; ++i) {
    const A a = row[2 * i];
    const A b = row[2 * i + 1];
    row[2 * i] = a * table.cos[i] - b * table.sin[i];
    row[2 * i + 1] = b * table.cos[i] + a * table.sin[i];
  }
  for_each_vector<A>(2 * table.count, [&](int64_t c, auto n) { store(out + c, load<n>(row + c)); });
}

template <class T>
void rotate_token(const rotary::Problem& p, int64_t token) {
  using A = Accumulator<T>;
  const T* x = static_cast<const T*>(p.x) + token * p.heads * p.width;
  T* out = static_cast<T*>(p.out) + token * p.heads * p.width;
  for (int64_t first = 0; first < p.pairs; first += kPairsPerTable) {
    const RotationTable<A> table(static_cast<const A*>(p.frequencies) + first,
                                 min(kPairsPerTable, p.pairs - first), p.signed_position<A>(token));
    for (int64_t head = 0; head < p.turned_heads; ++head) {
      const int64_t at = head * p.width + (p.halves ? first : 2 * first);
      if (p.halves) {
        turn_halves(table, x + at, out + at, p.pairs);
      } else {
        turn_neighbors(table, x + at, out + at);
      }
    }
  }
  for (int64_t head = 0; head < p.heads; ++head) {
    const int64_t turned = head < p.turned_heads ? 2 * p.pairs : 0;
    const int64_t at = head * p.width + turned;
    if (turned < p.width) __builtin_memcpy(out + at, x + at, (p.width - turned) * sizeof(T));
  }
}

void rotate(const rotary::Problem& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) {
    for_each_row(p.tokens, p.heads * p.width, [&](int64_t token) { rotate_token<T>(p, token); });
  });
}

}  // namespace

extern const rotary::Kernels rotary_kernels{rotate};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
