struct BlockImpl : torch::nn::Module, hearth::Checkpointable {
  torch::Tensor forward(const torch::Tensor& x) { return checkpointed(&BlockImpl::run, x); }
  torch::Tensor run(const torch::Tensor& x) { return linear(x).relu(); }
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(16, 16));
};
