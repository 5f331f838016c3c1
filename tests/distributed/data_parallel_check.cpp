// With several GPUs this runs LibTorch's data_parallel. A GPU build without any still links it.
#include <hearth/distributed/data_parallel.hpp>
#include <torch/nn/modules/linear.h>

int main() {
  const hearth::HardwareManager hw({.precision = hearth::Precision::FP32});
  torch::nn::Linear model(4, 3);
  hw.prepare_model(*model);
  const at::Tensor x = at::randn({16, 4});
  hearth::data_parallel(hw, model, x).sum().backward();
  TORCH_CHECK(model->weight.grad()[0].cpu().allclose(x.sum(0), 1e-4, 1e-4), "wrong gradient");
}
