// LibTorch's switch for TF32, for a scope.
#pragma once

#include <ATen/Context.h>

namespace hearth::testing {

class AllowTf32 {
 public:
  explicit AllowTf32(bool allowed = true) { at::globalContext().setAllowTF32CuBLAS(allowed); }
  ~AllowTf32() { at::globalContext().setAllowTF32CuBLAS(before_); }
  AllowTf32(const AllowTf32&) = delete;
  AllowTf32& operator=(const AllowTf32&) = delete;

 private:
  bool before_ = at::globalContext().allowTF32CuBLAS();
};

}  // namespace hearth::testing
