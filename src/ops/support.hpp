// What every op does around its kernel: checks, buffers, dropout and autocast.
#pragma once

#include <ATen/TracerMode.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

#include "platform/random.hpp"

namespace hearth::detail {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline bool given(const OptionalTensor& tensor) { return tensor.has_value() && tensor->defined(); }

inline OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

inline bool needs_grad(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

/// False for the stand-ins that shape inference and tracing pass.
inline bool holds_data(const Tensor& tensor) {
  return !tensor.is_meta() && !tensor.key_set().has(c10::DispatchKey::Python);
}

/// Whether a tracer records this call. It would miss what is written outside LibTorch's ops.
bool is_traced(const Tensor& tensor);

/// float64 for float64, and float32 for the rest.
inline at::ScalarType accumulator_type(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

/// Where a running maximum of this accumulator type starts.
inline double lowest_score(at::ScalarType type) {
  return type == at::kDouble ? kernels::kLowest<double> : kernels::kLowest<float>;
}

/// Plans are written outside LibTorch's ops, so a trace would hold them as uninitialised memory.
inline void check_not_tracing(const char* what) {
  TORCH_CHECK(!at::tracer::impl::is_dispatch_enabled(), what,
              " cannot be planned while tracing; make it once, outside the traced function");
}

/// A contiguous copy of `tensor` on the host, for which the host waits. An op gathers all that it
/// must know into one such call. Profiles show it as `hearth::read_on_host`.
Tensor read_on_host(const Tensor& tensor);

/// Keeps the memory of `tensors` from being reused until the current stream has done the work that
/// it holds when they are freed. For plans, which may be read on any stream and destroyed at once.
void record_stream(at::TensorList tensors);

/// Checks an op's arguments against its first tensor, with errors that name the op and the
/// argument.
class ArgumentCheck {
 public:
  /// `first` must be dense, and float32, float16, bfloat16 or float64.
  ArgumentCheck(const char* op, const char* name, const Tensor& first);

  /// `tensor` is dense and on the first one's device.
  void placed(const char* name, const Tensor& tensor) const;
  /// As `placed`, and its type is the first one's.
  void same_type(const char* name, const Tensor& tensor) const;
  /// As `placed`, and its type is the first one's or the accumulator type of that.
  void same_or_accumulator_type(const char* name, const Tensor& tensor) const;
  /// As `placed`, and its type is the first one's, or half precision beside float32.
  void same_or_half_type(const char* name, const Tensor& tensor) const;
  void rank(const char* name, const Tensor& tensor, int64_t rank, const char* meaning) const;
  void shape(const char* name, const Tensor& tensor, c10::SymIntArrayRef expected,
             const char* meaning) const;
  void probability(const char* name, double p) const;

  [[nodiscard]] const char* op() const { return op_; }
  [[nodiscard]] c10::Device device() const { return device_; }

 private:
  const char* op_;
  const char* first_name_;
  c10::Device device_ = at::kCPU;
  at::ScalarType dtype_ = at::kFloat;
};

/// The index of `name`. The error begins with `what`, which names the op and the argument.
int64_t index_in(c10::ArrayRef<std::string_view> names, const char* what, std::string_view name);

/// A GPU kernel moves this many bytes at a time, which it calls a pack.
inline constexpr int64_t kPackBytes = 16;

/// How many values a GPU kernel moves at a time in rows of `width`: a pack, if the rows end at
/// multiples of that, and otherwise one.
inline int64_t values_per_load(const Tensor& like, int64_t width) {
  const int64_t pack = kPackBytes / like.element_size();
  return width % pack == 0 ? pack : 1;
}

kernels::DType kernel_type(at::ScalarType dtype);

/// An uninitialised buffer for a kernel to write. Large ones on the CPU ask for huge pages, which
/// are several times cheaper to touch first, and to gather from.
Tensor new_buffer(c10::SymIntArrayRef sizes, const at::TensorOptions& options);

/// `tensor` as a contiguous, 16-byte aligned array of `dtype`. What is undefined stays so.
Tensor dense(const Tensor& tensor, at::ScalarType dtype);

/// [..., D] as a dense [rows, D]. What is undefined stays so.
Tensor as_rows(const Tensor& tensor);

inline const void* read_pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

inline void* write_pointer(const Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr() : nullptr;
}

/// A fresh seed from LibTorch's generator, on the device of `like`. Undefined where `p` is zero.
Tensor draw_seed(double p, const Tensor& like);

kernels::DropoutRate dropout_rate(const ArgumentCheck& check, double p, const Tensor& seed);

/// The kernels' dropout factors, in plain ATen. `rows` and `columns` are int64 and broadcast.
Tensor dropout_factors(const Tensor& rows, const Tensor& columns, const Tensor& seed, double p,
                       at::ScalarType dtype);

bool is_autocast_on(c10::Device device);

/// Turns autocast off in a scope.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// `tensor` in its device's autocast type, or in float32. Both leave float64 and other devices
/// alone.
Tensor to_autocast_type(const Tensor& tensor);
Tensor to_float(const Tensor& tensor);

}  // namespace hearth::detail
