// The check of a GPU kernel, the first time that a variant of it runs on a device.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <hearth/ops/path.hpp>

#include <array>
#include <functional>

namespace hearth::detail {

/// Up to four numbers that tell apart the compiled variants of an op's kernels for one type, such
/// as a head size and whether there is dropout. Each variant is checked on its own.
using Variant = std::array<int64_t, 4>;

/// A tiny case that a GPU kernel must get right before it is trusted on a device.
struct Trial {
  Variant variant = {};
  /// The outputs and gradients of the case on a path and a device, the same on every call. It must
  /// not draw from the default generators.
  std::function<std::vector<at::Tensor>(Path, c10::Device)> run;
};

/// Empty if the kernel may run, and otherwise why not. A failure is remembered, and warned of once.
/// A trial cannot run inside a graph capture, so there an unchecked kernel runs only if `forced`.
std::string first_use_obstacle(const char* op, const at::Tensor& like, const Trial& trial,
                               bool forced);

void forget_first_uses();

/// Makes a trial's inputs, the same each time and on each device, and differentiates its results.
class TrialData {
 public:
  /// On the composite path the values are rounded to `dtype`, but held in float32.
  TrialData(Path path, c10::Device device, at::ScalarType dtype);

  /// Normal values times `scale`, of which `results` takes the gradient.
  at::Tensor input(at::IntArrayRef shape, double scale = 1);
  [[nodiscard]] at::Tensor integers(int64_t below, at::IntArrayRef shape) const;
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] at::Tensor seed() const { return integers(int64_t{1} << 62, {1}); }

  /// The outputs, then the gradient of each input.
  [[nodiscard]] std::vector<at::Tensor> results(std::vector<at::Tensor> outputs) const;

 private:
  [[nodiscard]] at::Tensor values(at::IntArrayRef shape, double scale) const;

  c10::Device device_;
  at::ScalarType rounded_to_;
  at::ScalarType held_in_;
  at::Generator random_;
  std::vector<at::Tensor> inputs_;
};

}  // namespace hearth::detail
