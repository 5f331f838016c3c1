// One rank that trains the MLP of ddp_rank.py, with the same weights, data and output.
#include <hearth/distributed/ddp.hpp>
#include <hearth/train/fused_adam.hpp>
#include <hearth/train/train_step.hpp>
#include <hearth/train/weights.hpp>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

int main(int argc, char** argv) {
  TORCH_CHECK(argc == 4 || argc == 5, "usage: WIDTH BATCH STEPS [GRADIENTS_FILE]");
  const int64_t width = std::stoll(argv[1]);
  hearth::ProcessGroup group;
  hearth::HardwareManager hw({.device = "cpu", .precision = hearth::Precision::FP32, .threads = 1});
  at::manual_seed(group.rank());
  torch::nn::Sequential model;
  for (int i = 0; i < 4; ++i) {
    model->push_back(torch::nn::Linear(width, 4 * width));
    model->push_back(torch::nn::GELU());
    model->push_back(torch::nn::Linear(4 * width, width));
  }
  const at::Tensor x = at::randn({std::stoll(argv[2]), width});
  const auto loss = [&] { return at::mse_loss(model->forward(x), x); };
  hearth::DistributedDataParallel ddp(group, *model);
  if (argc == 5) {
    ddp.backward(loss());
    hearth::TensorMap grads;
    for (const auto& item : model->named_parameters()) grads[item.key()] = item->grad();
    hearth::write_safetensors(argv[4] + std::to_string(group.rank()), {grads});
    return 0;
  }
  hearth::FusedAdamW optimizer(model->parameters(), 1e-4);
  hearth::TrainStep step(hw, ddp, optimizer, {.skip_nonfinite = false});
  std::vector<double> times;
  double last = 0;
  for (int i = 0; i < std::stoi(argv[3]); ++i) {
    const auto start = std::chrono::steady_clock::now();
    last = step(loss).loss.item<double>();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  std::cout << R"({"step_ms": )" << 1000 * times[times.size() / 2] << R"(, "loss": )" << last
            << "}\n";
}
