const auto found = hearth::find_batch_size(step, [&](int64_t size) {
  return model(torch::randn({size, 16}, hw.device())).square().mean();
});
const hearth::BatchSplit split = found.split(/*wanted=*/4096);
step.set_accumulation_steps(split.accumulation_steps);  // on batches of split.micro_batch
