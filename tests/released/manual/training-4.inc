torch::Tensor loss;
{
  auto scope = hw.autocast();
  loss = torch::mse_loss(model(x), y);
}
hw.backward_and_step(loss, optimizer);  // Scales under fp16, steps and zeroes the gradients.
