// Runs one C++ snippet of the released manual, by name. test_snippets.py checks what each prints.
//
// manual/ holds the snippets as commit 836c9bd had them, and they never change. This file uses
// neither GoogleTest nor its precompiled header, which would supply includes that users lack.
#include <hearth/hearth.hpp>
#include <torch/torch.h>

// The two whole programs come first, with only their own includes. Each `int main()` turns into an
// unused declaration and the head of a function that returns nothing.
// clang-format off
#define main() before_readme(); void readme()
#include <readme-1.inc>
#undef main
#define main() before_getting_started(); void getting_started()
#include <getting-started-1.inc>
#undef main
// clang-format on

#include <hearth/data/dbn.hpp>
#include <hearth/data/market_files.hpp>

namespace {

/// What the manual's other snippets take as given: a model that can fit `y` exactly.
struct Given {
  torch::Tensor x = torch::randn({256, 16});
  torch::Tensor y = x.flip(1);
  torch::nn::Linear model{16, 16};
  torch::optim::Adam optimizer{model->parameters(), 1e-2};

  double error() { return torch::mse_loss(model(x), y).item<double>(); }

  void distributed() {
#include <distributed-1.inc>
    TORCH_CHECK(train.steps() == 1000 && error() < 1e-3);
  }
};

struct Training : Given {
  hearth::HardwareManager hw;
  hearth::TrainStep step{hw, *model, optimizer};

  void attention() {
    x = torch::randn({2, 300, 512});
#include <attention-1.inc>
    TORCH_CHECK(y.sizes() == x.sizes());
    // The last position sees the first one and the 255 before itself.
    attention->eval();
    x.requires_grad_();
    attention(x, mask).select(1, -1).sum().backward();
    const torch::Tensor position = torch::arange(300);
    TORCH_CHECK(x.grad()[0].any(1).equal((position == 0) | (position >= 299 - 255)));
  }

  void benchmarking() {
#include <benchmarking-1.inc>
  }

  void data() {
#include <data-1.inc>
    TORCH_CHECK(closes.equal(torch::tensor({2.0, 3.0}, closes.options())));
  }

  void checkpoints() {
#include <memory-1.inc>
    const torch::Tensor plain = (y * model(x)).relu();
    TORCH_CHECK(b.allclose(plain));
    TORCH_CHECK(torch::autograd::grad({b.sum()}, {model->weight})[0].allclose(
        torch::autograd::grad({plain.sum()}, {model->weight})[0]));
    TORCH_CHECK(outputs.sizes().equals({1000, 8, 32}) && outputs[-1].equal(std::get<0>(state)[0]));
  }

  void checkpointable() {
#include <memory-2.inc>
    BlockImpl block;
    const auto gradient = [&] {
      return torch::autograd::grad({block.forward(x).sum()}, {block.linear->weight})[0];
    };
    const torch::Tensor plain = gradient();
    hearth::HardwareManager({.gradient_checkpointing = true}).prepare_model(block);
    TORCH_CHECK(block.forward(x).grad_fn()->name() != block.run(x).grad_fn()->name());
    TORCH_CHECK(gradient().allclose(plain));
  }

  void batch_size() {
    const double before = error();
#include <memory-3.inc>
    TORCH_CHECK(split.micro_batch * split.accumulation_steps == 4096 && error() == before);
  }

  void saving() {
#include <saving-1.inc>
    TORCH_CHECK(step.steps() == 1000 && error() < 1e-3);
  }

  /// After `saving`, whose checkpoint it reads.
  void weights() {
    TORCH_CHECK(error() > 0.1);
#include <saving-2.inc>
    TORCH_CHECK(error() < 1e-3);
  }

  void schedule() {
#include <training-1.inc>
    const auto rate_after = [&](int64_t steps) {
      while (scheduled.steps() < steps) scheduled([&] { return torch::mse_loss(model(x), y); });
      return scheduled.schedule().learning_rate();
    };
    TORCH_CHECK(std::abs(rate_after(50) - 1.5e-4) < 1e-5);
    TORCH_CHECK(std::abs(rate_after(100) - 3e-4) < 1e-5);
  }

  void prefetcher() {
    const auto size = [&] { return model(x).square().mean().item<double>(); };
    const double before = size();
#include <training-2.inc>
    TORCH_CHECK(step.steps() == 100 && size() < before / 10);
  }

  void compile() {
    const double before = error();
#include <training-3.inc>
    TORCH_CHECK(step.steps() == 1 && error() < before);
    TORCH_CHECK(infer({x}).allclose(model(x), 1e-4, 1e-5));
  }

  void own_loop() {
#include <training-4.inc>
    TORCH_CHECK(error() < loss.item<double>());
    TORCH_CHECK(!model->weight.grad().defined() || !model->weight.grad().any().item<bool>());
  }

  void transformer() {
    const torch::Tensor input = torch::randn({2, 10, 512});
    x = input;
#include <transformer-1.inc>
    TORCH_CHECK(x.sizes() == input.sizes() && !x.allclose(input));
    const torch::Tensor start = block(input.slice(1, 0, 4), hearth::AttentionMask::causal());
    TORCH_CHECK(start.allclose(x.slice(1, 0, 4), 1e-4, 1e-4));
  }
};

template <class Snippets>
std::function<void()> given(void (Snippets::*snippet)()) {
  return [snippet] { (Snippets().*snippet)(); };
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::function<void()>> snippets{
      {"attention-1", given(&Training::attention)},
      {"benchmarking-1", given(&Training::benchmarking)},
      {"data-1", given(&Training::data)},
      {"distributed-1", given(&Given::distributed)},
      {"getting-started-1", getting_started},
      {"memory-1", given(&Training::checkpoints)},
      {"memory-2", given(&Training::checkpointable)},
      {"memory-3", given(&Training::batch_size)},
      {"readme-1", readme},
      {"saving-1", given(&Training::saving)},
      {"saving-2", given(&Training::weights)},
      {"training-1", given(&Training::schedule)},
      {"training-2", given(&Training::prefetcher)},
      {"training-3", given(&Training::compile)},
      {"training-4", given(&Training::own_loop)},
      {"transformer-1", given(&Training::transformer)}};
  TORCH_CHECK(argc == 2, "usage: SNIPPET");
  torch::manual_seed(0);
  snippets.at(argv[1])();
}
