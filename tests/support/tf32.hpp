// For tests of TF32.
#pragma once

#include <ATen/Context.h>

#include "support/paths.hpp"

namespace hearth::testing {

/// Sets LibTorch's switch for a scope.
class AllowTf32 {
 public:
  AllowTf32() { at::globalContext().setAllowTF32CuBLAS(true); }
  ~AllowTf32() { at::globalContext().setAllowTF32CuBLAS(before_); }
  AllowTf32(const AllowTf32&) = delete;
  AllowTf32& operator=(const AllowTf32&) = delete;

 private:
  bool before_ = at::globalContext().allowTF32CuBLAS();
};

/// A real card has it if LibTorch's own product rounds there.
inline bool has_tf32(const Route& route) {
  if (route.detail != "cuda") return route.detail == "emulated_sm80";
  const AllowTf32 tf32;
  const Tensor m = at::randn({256, 256}, route.device);
  return !close(m.mm(m), m.to(at::kDouble).mm(m.to(at::kDouble)), 2e-5);
}

}  // namespace hearth::testing
