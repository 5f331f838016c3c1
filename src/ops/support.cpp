#include "ops/support.hpp"

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <hearth/detail/huge_pages.hpp>
#include <hearth/ops/detail/device_backend.hpp>

#include <cmath>
#include <limits>

namespace hearth::detail {
namespace {

constexpr int64_t kLow32 = 0xffffffff;

/// `kernels::mix`, on int64 tensors that hold 32 bits.
Tensor mix(const Tensor& keys) {
  const auto fold = [](const Tensor& x, int shift) {
    return x.bitwise_xor(x.bitwise_right_shift(shift));
  };
  // As signed 32-bit numbers the constants give the same low bits, and no product overflows.
  const Tensor x = fold(keys, 16).mul(static_cast<int32_t>(kernels::kMixFirst)).bitwise_and(kLow32);
  return fold(fold(x, 13).mul(static_cast<int32_t>(kernels::kMixSecond)).bitwise_and(kLow32), 16);
}

kernels::DropoutRate rate_of(double p) {
  return {.threshold = static_cast<uint32_t>(std::min(std::ldexp(p, 32), double{kLow32})),
          .scale = p < 1 ? 1 / (1 - p) : 0};
}

bool autocast_applies(const Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble &&
         at::autocast::is_autocast_available(tensor.device().type());
}

}  // namespace

ArgumentCheck::ArgumentCheck(const char* op, const char* name, const Tensor& first)
    : op_(op), first_name_(name) {
  TORCH_CHECK(first.defined(), op, ": ", name, " is undefined");
  device_ = first.device();
  dtype_ = first.scalar_type();
  placed(name, first);
  TORCH_CHECK(dtype_ == at::kFloat || dtype_ == at::kHalf || dtype_ == at::kBFloat16 ||
                  dtype_ == at::kDouble,
              op, ": ", name, " has type ", dtype_, "; expected Float, Half, BFloat16 or Double");
}

void ArgumentCheck::placed(const char* name, const Tensor& tensor) const {
  TORCH_CHECK(tensor.defined(), op_, ": ", name, " is undefined");
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), op_, ": ", name,
              " is sparse or nested; expected a dense tensor");
  TORCH_CHECK(tensor.device() == device_, op_, ": ", name, " is on ", tensor.device(), " but ",
              first_name_, " is on ", device_);
}

void ArgumentCheck::same_type(const char* name, const Tensor& tensor) const {
  placed(name, tensor);
  TORCH_CHECK(tensor.scalar_type() == dtype_, op_, ": ", name, " has type ", tensor.scalar_type(),
              " but ", first_name_, " has type ", dtype_);
}

void ArgumentCheck::same_or_accumulator_type(const char* name, const Tensor& tensor) const {
  placed(name, tensor);
  if (tensor.scalar_type() != accumulator_type(dtype_)) same_type(name, tensor);
}

void ArgumentCheck::same_or_half_type(const char* name, const Tensor& tensor) const {
  placed(name, tensor);
  const bool is_half = tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
  if (!is_half || dtype_ != at::kFloat) same_type(name, tensor);
}

void ArgumentCheck::rank(const char* name, const Tensor& tensor, int64_t rank,
                         const char* meaning) const {
  TORCH_CHECK(tensor.dim() == rank, op_, ": ", name, " has shape ", tensor.sym_sizes(),
              "; expected ", meaning);
}

void ArgumentCheck::shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected,
                          const char* meaning) const {
  TORCH_CHECK(tensor.sym_sizes() == expected, op_, ": ", name, " has shape ", tensor.sym_sizes(),
              "; expected ", expected, ", ", meaning);
}

void ArgumentCheck::probability(const char* name, double p) const {
  TORCH_CHECK(p >= 0 && p <= 1, op_, ": ", name, " is ", p, "; expected a value from 0 to 1");
}

bool is_traced(const Tensor& tensor) {
  using c10::impl::TorchDispatchModeKey;
  return !holds_data(tensor) || at::tracer::impl::is_dispatch_enabled() ||
         c10::impl::TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY).has_value();
}

Tensor read_on_host(const Tensor& tensor) {
  RECORD_FUNCTION("hearth::read_on_host", c10::ArrayRef<const c10::IValue>());
  return tensor.to(at::kCPU).contiguous();
}

void record_stream(at::TensorList tensors) {
  RECORD_FUNCTION("hearth::record_stream", c10::ArrayRef<const c10::IValue>());
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined() || !holds_data(tensor)) continue;
    const c10::Device device = tensor.device();
    if (const auto stream = backend_of(device).stream(device)) tensor.record_stream(*stream);
  }
}

kernels::DType kernel_type(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf: return kernels::DType::Float16;
    case at::kBFloat16: return kernels::DType::BFloat16;
    case at::kDouble: return kernels::DType::Float64;
    default: return kernels::DType::Float32;
  }
}

int64_t index_in(c10::ArrayRef<std::string_view> names, const char* what, std::string_view name) {
  const auto* const found = std::ranges::find(names, name);
  TORCH_CHECK(found != names.end(), what, " is \"", name, "\"; expected one of ",
              c10::Join(", ", names));
  return found - names.begin();
}

Tensor new_buffer(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
  Tensor buffer = at::empty_symint(sizes, options);
  if (buffer.is_cpu() && holds_data(buffer)) {
    advise_huge_pages(buffer.mutable_data_ptr(), buffer.nbytes());
  }
  return buffer;
}

Tensor dense(const Tensor& tensor, at::ScalarType dtype) {
  if (!tensor.defined()) return {};
  if (tensor.scalar_type() == dtype && tensor.is_contiguous() &&
      (!holds_data(tensor) ||
       reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kPackBytes == 0)) {
    return tensor;
  }
  return new_buffer(tensor.sym_sizes(), tensor.options().dtype(dtype)).copy_(tensor);
}

Tensor as_rows(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return dense(tensor, tensor.scalar_type()).view({-1, tensor.size(-1)});
}

Tensor draw_seed(double p, const Tensor& like) {
  if (p == 0) return {};
  return at::randint(std::numeric_limits<int64_t>::max(), {1}, like.options().dtype(at::kLong));
}

kernels::DropoutRate dropout_rate(const ArgumentCheck& check, double p, const Tensor& seed) {
  if (p == 0) return {};
  TORCH_CHECK(seed.defined(), check.op(), ": dropout needs a seed");
  check.placed("seed", seed);
  check.shape("seed", seed, {1}, "one int64");
  kernels::DropoutRate rate = rate_of(p);
  rate.seed = seed.const_data_ptr<int64_t>();
  return rate;
}

Tensor dropout_factors(const Tensor& rows, const Tensor& columns, const Tensor& seed, double p,
                       at::ScalarType dtype) {
  const Tensor low = seed.bitwise_and(kLow32);
  const Tensor high = seed.bitwise_right_shift(32).bitwise_and(kLow32);
  const Tensor inner = mix(rows.bitwise_and(kLow32).bitwise_xor(low));
  const Tensor row_keys =
      mix(inner.add(rows.bitwise_right_shift(32)).add(high).bitwise_and(kLow32));
  const Tensor column_keys = mix(columns.add(high.bitwise_not()).bitwise_and(kLow32));
  const kernels::DropoutRate rate = rate_of(p);
  const Tensor keeps = mix(row_keys.bitwise_xor(column_keys)).ge(int64_t{rate.threshold});
  return keeps.to(dtype).mul(rate.scale);
}

bool is_autocast_on(c10::Device device) {
  return at::autocast::is_autocast_available(device.type()) &&
         at::autocast::is_autocast_enabled(device.type());
}

Tensor to_autocast_type(const Tensor& tensor) {
  if (!autocast_applies(tensor) || !is_autocast_on(tensor.device())) return tensor;
  const at::DeviceType device = tensor.device().type();
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
}

Tensor to_float(const Tensor& tensor) {
  return autocast_applies(tensor) ? tensor.to(at::kFloat) : tensor;
}

}  // namespace hearth::detail
