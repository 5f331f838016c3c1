hearth::ProcessGroup group;  // before the manager, which takes this rank's GPU and cores
hearth::HardwareManager manager;
manager.prepare_model(*model);
hearth::DistributedDataParallel ddp(group, *model);
hearth::TrainStep train(manager, ddp, optimizer);

const hearth::ShardedSampler sampler(
    x.size(0), {.global_batch_size = 64, .rank = group.rank(), .world_size = group.world_size()});
while (train.steps() < 1000) {
  const torch::Tensor rows = manager.prepare_data(sampler.indices(train.steps()));
  train([&] { return torch::mse_loss(model(x.index({rows})), y.index({rows})); }, rows.numel());
}
