// RMSNorm for one instruction set. params.hpp has the mathematics. A task is a run of rows, and
// each row is read from memory once: its later passes find it in cache.
#include "norm/params.hpp"
#include "platform/cpu/for_each_row.hpp"
#include "platform/cpu/rows.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {
namespace {

template <class T>
Accumulator<T> inverse_rms(const T* x, const norm::Problem& p) {
  const Accumulator<T> squares = sum_over<Accumulator<T>>(
      p.width, [&](int64_t c, auto n) { return load<n>(x + c) * load<n>(x + c); });
  return static_cast<Accumulator<T>>(
      1 / __builtin_sqrt(squares / static_cast<double>(p.width) + p.eps));
}

template <class T>
void normalize(const norm::Problem& p) {
  using A = Accumulator<T>;
  const A* weight = static_cast<const A*>(p.weight);
  for_each_row(p.rows, p.width, [&](int64_t row) {
    const T* x = static_cast<const T*>(p.x) + row * p.width;
    if (p.addend != nullptr) {
      const T* addend = static_cast<const T*>(p.addend) + row * p.width;
      T* sum = static_cast<T*>(p.sum) + row * p.width;
      for_each_vector<A>(p.width, [&](int64_t c, auto n) {
        store(sum + c, load<n>(x + c) + load<n>(addend + c));
      });
      x = sum;
    }
    const A r = inverse_rms(x, p);
    T* out = static_cast<T*>(p.out) + row * p.width;
    for_each_vector<A>(p.width, [&](int64_t c, auto n) {
      store(out + c, load<n>(x + c) * r * load<n>(weight + c));
    });
  });
}

template <class T>
void differentiate(const norm::Problem& p) {
  using A = Accumulator<T>;
  const A* weight = static_cast<const A*>(p.weight);
  for_each_row<norm::kRowsPerPart>(p.rows, p.width, [&](int64_t row) {
    const T* x = static_cast<const T*>(p.x) + row * p.width;
    const T* g = static_cast<const T*>(p.grad_out) + row * p.width;
    const T* addend =
        p.addend != nullptr ? static_cast<const T*>(p.addend) + row * p.width : nullptr;
    T* out = static_cast<T*>(p.out) + row * p.width;
    A* part = static_cast<A*>(p.weight_parts) + row / norm::kRowsPerPart * p.width;
    if (row % norm::kRowsPerPart == 0) fill_zeros(part, p.width);
    const A r = inverse_rms(x, p);
    const A dot = sum_over<A>(p.width, [&](int64_t c, auto n) {
      return load<n>(g + c) * load<n>(weight + c) * load<n>(x + c);
    });
    const A x_factor = dot * r * r / static_cast<A>(p.width);
    for_each_vector<A>(p.width, [&](int64_t c, auto n) {
      const auto dx = (load<n>(g + c) * load<n>(weight + c) - load<n>(x + c) * x_factor) * r;
      store(part + c, load<n>(part + c) + load<n>(g + c) * load<n>(x + c) * r);
      store(out + c, addend != nullptr ? dx + load<n>(addend + c) : dx);
    });
  });
}

void forward(const norm::Problem& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { normalize<T>(p); });
}

void backward(const norm::Problem& p, void* /*stream*/) {
  with_type(p.dtype, [&]<class T>(T) { differentiate<T>(p); });
}

}  // namespace

extern const norm::Kernels norm_kernels{forward, backward};

}  // namespace hearth::kernels::cpu::HEARTH_ISA
