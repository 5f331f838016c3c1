// An emulated GPU under the ops.
#pragma once

#include <c10/core/Allocator.h>
#include <hearth/ops/detail/device_backend.hpp>

#include <vector>

#include "emulator/machine.hpp"
#include "kernel_set.hpp"

namespace hearth::emulator {

/// The kernels as built for each emulated card in this executable.
const std::vector<const kernels::KernelSet*>& cards();

bool is_sanitized();

/// For a scope, the ops treat CPU tensors as being on this card. New tensors start as NaN, and are
/// followed by guard bytes that are checked when they are freed.
class ScopedCard final : detail::DeviceBackend {
 public:
  explicit ScopedCard(const kernels::KernelSet& card, const Options& with = {});
  ~ScopedCard() override;
  ScopedCard(const ScopedCard&) = delete;
  ScopedCard& operator=(const ScopedCard&) = delete;

 private:
  [[nodiscard]] bool accepts(c10::Device device) const override { return device.is_cpu(); }
  [[nodiscard]] Path kernel_path() const override { return Path::GpuKernel; }
  [[nodiscard]] const kernels::KernelSet* kernels() const override { return &card_; }
  [[nodiscard]] bool is_capturing(c10::Device /*device*/) const override {
    return card_.is_capturing(nullptr);
  }
  void synchronize(c10::Device /*device*/) const override {}

  const kernels::KernelSet& card_;
  c10::Allocator* allocator_;
};

/// Called for each tensor whose guard bytes were overwritten. By default it fails the test.
extern std::function<void()> on_overrun;

}  // namespace hearth::emulator
