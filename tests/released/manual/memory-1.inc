torch::Tensor a = hearth::checkpoint(model, x);
torch::Tensor b = hearth::checkpoint([=](const torch::Tensor& t) { return (t * a).relu(); }, y);

torch::nn::LSTM lstm(16, 32);
auto [outputs, state] = hearth::checkpoint_rnn(lstm, torch::randn({1000, 8, 16}));
