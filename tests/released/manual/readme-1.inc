#include <hearth/hearth.hpp>
#include <torch/torch.h>

int main() {
  hearth::HardwareManager hw({.precision = hearth::Precision::Auto, .memory_fraction = 0.8});

  hearth::nn::GATConv conv(hearth::nn::GATConvOptions(16, 8).heads(4));
  hw.prepare_model(*conv);
  auto x = hw.prepare_data(torch::randn({100, 16}));
  auto y = hw.prepare_data(torch::randn({100, 32}));
  hearth::Graph graph(hw.prepare_data(torch::randint(100, {2, 500})), /*num_nodes=*/100);

  torch::optim::Adam optimizer(conv->parameters(), 1e-2);
  hearth::TrainStep step(hw, *conv, optimizer, {.clip_norm = 1.0});
  for (int i = 0; i < 100; ++i) {
    hearth::StepResult result = step([&] { return torch::mse_loss(conv(x, graph), y); });
    std::cout << result.loss.item<float>() << '\n';
  }
}
