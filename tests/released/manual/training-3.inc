auto train = hearth::compile_model(step, [&](const auto& in) { return torch::mse_loss(model(in[0]), in[1]); });
train({x, y});

auto infer = hearth::compile_model(hw, *model, [&](const auto& in) { return model(in[0]); }, {x});
model->eval();
infer({x});
