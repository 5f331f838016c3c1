hearth::FusedAdamW fused(model->parameters(), torch::optim::AdamWOptions(3e-4).weight_decay(0.1));
hearth::TrainStep scheduled(hw, *model, fused,
                            {.schedule = {{.warmup_steps = 100, .total_steps = 5000}}});
