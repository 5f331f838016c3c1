#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace hearth {

/// Tensors by name, like a state dict in Python.
using TensorMap = std::map<std::string, at::Tensor>;

}  // namespace hearth
