// An emulated GPU under the ops.
#pragma once

#include <c10/core/Allocator.h>

#include <vector>

#include "emulator/machine.hpp"
#include "kernel_set.hpp"

namespace hearth::emulator {

/// The kernels as built for each emulated card in this executable.
const std::vector<const kernels::KernelSet*>& cards();

bool is_sanitized();

/// For a scope, the ops treat CPU tensors as being on this card. New tensors start as NaN, and are
/// followed by guard bytes that are checked when they are freed.
class ScopedCard {
 public:
  explicit ScopedCard(const kernels::KernelSet& card, const Options& with = {});
  ~ScopedCard();
  ScopedCard(const ScopedCard&) = delete;
  ScopedCard& operator=(const ScopedCard&) = delete;

 private:
  c10::Allocator* allocator_;
};

/// Called for each tensor whose guard bytes were overwritten. By default it fails the test.
extern std::function<void()> on_overrun;

}  // namespace hearth::emulator
