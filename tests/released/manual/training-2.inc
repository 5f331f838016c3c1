const hearth::ShardedSampler sampler(x.size(0), {.global_batch_size = 32, .seed = 1});
hearth::Prefetcher<torch::Tensor> batches(hw, [&, next = step.steps()]() mutable {
  return next < 100 ? std::optional(x.index_select(0, sampler.indices(next++))) : std::nullopt;
});
for (const torch::Tensor& batch : batches) step([&] { return model(batch).square().mean(); });
