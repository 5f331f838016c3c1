#include <hearth/hearth.hpp>
#include <torch/torch.h>

int main() {
  hearth::ProcessGroup group;
  hearth::HardwareManager hw;
  torch::manual_seed(0);
  const torch::Tensor x = torch::randn({10000, 16});
  const torch::Tensor y = x.sum(1, true).sin();

  torch::nn::Sequential model(torch::nn::Linear(16, 64), hearth::nn::FusedFFN(64, 192),
                              torch::nn::Linear(64, 1));
  hw.prepare_model(*model);
  hearth::DistributedDataParallel ddp(group, *model);
  hearth::FusedAdamW optimizer(model->parameters(), 3e-3);
  hearth::TrainStep step(hw, ddp, optimizer,
                         {.clip_norm = 1, .schedule = {{.warmup_steps = 50, .total_steps = 2000}}});
  hearth::TrainingState state(step);
  state.resume("run/checkpoint.safetensors");

  const hearth::ShardedSampler sampler(
      x.size(0), {.global_batch_size = 128, .rank = group.rank(), .world_size = group.world_size()});
  while (step.steps() < 2000) {
    const torch::Tensor rows = sampler.indices(step.steps());
    const auto batch = hw.prepare_data(std::pair(x.index({rows}), y.index({rows})));
    const hearth::StepResult result = step(
        [&] { return torch::mse_loss(model->forward(batch.first), batch.second); }, rows.numel());
    if (step.steps() % 500 != 0) continue;
    state.save("run/checkpoint.safetensors");
    const double loss = group.mean(result.loss.item<double>(), rows.numel());
    if (group.is_main()) std::cout << "loss " << loss << '\n';
  }
}
