hearth::TrainingState state(step);
double best_loss = 1e9;
state.add("best_loss", best_loss);
state.resume("run/checkpoint.safetensors");
while (step.steps() < 1000) {
  step([&] { return torch::mse_loss(model(x), y); });
  if (step.steps() % 100 == 0) state.save("run/checkpoint.safetensors");
}
