// The frequencies of the rotary embedding.
#include "ops/rotary/frequencies.hpp"

#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>

#include <cmath>
#include <list>
#include <numbers>

#include "ops/cached.hpp"
#include "ops/support.hpp"

namespace hearth {
namespace {

/// Short wavelengths stay, long ones are stretched by the factor, and those between are blended.
at::Tensor stretched(const at::Tensor& frequencies, const Llama3Scaling& s) {
  TORCH_CHECK(s.factor > 0 && s.original_context > 0 && s.low_frequency_factor > 0 &&
                  s.high_frequency_factor > s.low_frequency_factor,
              "rotary_frequencies: the scaling has factor ", s.factor, ", original_context ",
              s.original_context, ", low_frequency_factor ", s.low_frequency_factor,
              " and high_frequency_factor ", s.high_frequency_factor,
              "; expected positive values, with the low factor below the high one");
  const at::Tensor turns_in_context =
      frequencies.mul(static_cast<double>(s.original_context) / (2 * std::numbers::pi));
  const at::Tensor unchanged_share = turns_in_context.sub(s.low_frequency_factor)
                                         .div(s.high_frequency_factor - s.low_frequency_factor)
                                         .clamp(0, 1);
  return frequencies.div(s.factor).lerp(frequencies, unchanged_share);
}

struct FrequencyKey {
  int64_t head_size;
  double base;
  std::optional<Llama3Scaling> scaling;
  at::ScalarType dtype;
  c10::Device device;

  bool operator==(const FrequencyKey&) const = default;
};

struct KnownFrequencies {
  explicit KnownFrequencies(const FrequencyKey& of) : key(of) {}

  FrequencyKey key;
  detail::Cached<at::Tensor> tensor;
};

/// Entries are never dropped, since a captured graph may read them. Null once there are too many.
KnownFrequencies* find_or_add(const FrequencyKey& key) {
  constexpr size_t kMostEntries = 256;
  static std::mutex mutex;
  // Never destroyed: at exit, a GPU's runtime may be gone before its tensors.
  static auto* const known = new std::list<KnownFrequencies>;
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(*known, key, &KnownFrequencies::key);
  if (found != known->end()) return &*found;
  return known->size() < kMostEntries ? &known->emplace_back(key) : nullptr;
}

}  // namespace

at::Tensor rotary_frequencies(int64_t head_size, double base,
                              const std::optional<Llama3Scaling>& scaling, at::ScalarType dtype) {
  TORCH_CHECK(head_size >= 0 && head_size % 2 == 0, "rotary_frequencies: the head size is ",
              head_size, "; expected an even number");
  TORCH_CHECK(base > 0 && std::isfinite(base), "rotary_frequencies: base is ", base,
              "; expected a positive number");
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kDouble, "rotary_frequencies: dtype is ", dtype,
              "; expected Float or Double");
  // Rounded at the same steps as in Hugging Face's models, since a position multiplies any error.
  const at::Tensor exponents = at::arange(0, head_size, 2, dtype).div(head_size);
  const at::Tensor frequencies = at::pow(base, exponents).reciprocal();
  return scaling ? stretched(frequencies, *scaling) : frequencies;
}

at::Tensor detail::frequencies_for(const at::Tensor& x, double base,
                                   const std::optional<Llama3Scaling>& scaling) {
  const FrequencyKey key{x.sym_size(3).guard_int(__FILE__, __LINE__), base, scaling,
                         accumulator_type(x.scalar_type()), x.device()};
  const auto make = [&] {
    return rotary_frequencies(key.head_size, base, scaling, key.dtype).to(key.device);
  };
  KnownFrequencies* known = holds_data(x) ? find_or_add(key) : nullptr;
  if (known == nullptr) return make();
  return known->tensor.get(key.device, [&] {
    // A trace takes them as a constant, whether or not it is their first use.
    const at::tracer::impl::NoTracerDispatchMode untraced;
    return make();
  });
}

}  // namespace hearth
