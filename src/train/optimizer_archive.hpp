// LibTorch's archive is the one form that every optimizer has, and the only one in version 1.
#pragma once

#include <torch/optim/optimizer.h>

namespace hearth::detail {

/// The archive's bytes. Throws if the optimizer has state and writes none.
at::Tensor archive_of(const torch::optim::Optimizer& optimizer);

/// The optimizer lists each weight once, and the archive may list it more often.
void load_archive(torch::optim::Optimizer& optimizer, const at::Tensor& bytes);

}  // namespace hearth::detail
