// Times Hearth's parts of a training run beside LibTorch's own, in turns, and prints Markdown.
#include <c10/core/CPUAllocator.h>
#include <fmt/format.h>
#include <hearth/hearth.hpp>

#include <chrono>
#include <iostream>

namespace {

using at::Tensor;
using Work = std::function<void()>;

struct Setup {
  hearth::HardwareConfig config;
  double seconds;
  bool quick;

  [[nodiscard]] int64_t size(int64_t full) const { return quick ? full / 16 : full; }
};

struct Contestant {
  Work work;
  Work prepare = [] {};  ///< Not timed.
};

void print_row(const std::string& what, double theirs, double own) {
  std::cout << fmt::format("| {} | {:.4g} | {:.4g} | {:.4g}x |\n", what, theirs, own, theirs / own);
}

/// Prints the median milliseconds of both, and their ratio.
void compare(const Setup& setup, const std::string& what, const Contestant& peer,
             const Contestant& ours) {
  using Clock = std::chrono::steady_clock;
  const hearth::HardwareManager hw(setup.config);  // Later ones decide about reuse.
  std::array<std::vector<double>, 2> times;
  const auto deadline = Clock::now() + std::chrono::duration<double>(setup.seconds);
  for (int round = 0; round < 7 || Clock::now() < deadline; ++round) {
    for (size_t i = 0; i < 2; ++i) {
      const Contestant& contestant = i == 0 ? peer : ours;
      contestant.prepare();
      hw.synchronize();
      const auto start = Clock::now();
      contestant.work();
      hw.synchronize();
      const std::chrono::duration<double, std::milli> taken = Clock::now() - start;
      if (round >= 2) times.at(i).push_back(taken.count());
    }
  }
  for (auto& samples : times) std::ranges::sort(samples);
  const double theirs = times[0][times[0].size() / 2];
  const double own = times[1][times[1].size() / 2];
  print_row(what, theirs, own);
}

void check_same(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.allclose(b, 1e-3, 1e-4), "the results differ");
}

enum class Memory : std::uint8_t { LibTorch, NoReuse, Reuse };

class Allocators {
 public:
  explicit Allocators(hearth::HardwareConfig config)
      : config_(std::move(config)), hw_(config_), hearths_(c10::GetCPUAllocator()) {}
  ~Allocators() { c10::SetCPUAllocator(hearths_, UINT8_MAX); }

  /// `step`, timed after two more that settle the heap.
  Contestant with(Memory memory, const Work& step) {
    return {step, [this, memory, step] {
              config_.memory_efficient = memory == Memory::Reuse;
              hw_.emplace(config_);
              c10::SetCPUAllocator(
                  memory == Memory::LibTorch ? c10::GetDefaultCPUAllocator() : hearths_, UINT8_MAX);
              for (int i = 0; i < 2; ++i) step();
            }};
  }

 private:
  hearth::HardwareConfig config_;
  std::optional<hearth::HardwareManager> hw_;
  c10::Allocator* hearths_;
};

void adam(const Setup& setup, int64_t tensors, int64_t rows, Memory peers) {
  const c10::Device device = hearth::HardwareManager(setup.config).device();
  Allocators allocators(setup.config);
  std::array<std::vector<Tensor>, 2> weights;
  for (auto& own : weights) {
    at::manual_seed(0);
    for (int64_t i = 0; i < tensors; ++i) {
      own.push_back(at::randn({setup.size(rows), 1024}, device).requires_grad_());
      own.back().mutable_grad() = at::randn_like(own.back());
    }
  }
  torch::optim::AdamW plain(weights[0]);
  hearth::FusedAdamW fused(weights[1]);
  compare(setup,
          c10::str("AdamW, ", tensors, " x [", setup.size(rows), ", 1024]",
                   peers == Memory::Reuse ? ", the peer with Hearth's allocator" : ""),
          allocators.with(peers, [&] { plain.step(); }),
          allocators.with(Memory::Reuse, [&] { fused.step(); }));
  check_same(weights[0][0], weights[1][0]);
}

/// A step has to read four arrays and write three, as these two passes do.
void adam_floor(const Setup& setup) {
  const c10::Device device = hearth::HardwareManager(setup.config).device();
  const Tensor weight = at::randn({setup.size(16384), 1024}, device).requires_grad_();
  weight.mutable_grad() = at::randn_like(weight);
  hearth::FusedAdamW fused({weight});
  const Tensor arrays = at::randn({4, weight.numel()}, device);
  const Work touch = [&] {
    arrays[0].add_(arrays[1]);
    arrays.narrow(0, 2, 2).neg_();
  };
  compare(setup, "AdamW, against reading and writing as much", {touch}, {[&] { fused.step(); }});
}

void gradient_checkpointing(const Setup& setup) {
  const hearth::HardwareManager hw(setup.config);
  std::vector<hearth::nn::TransformerBlock> blocks;
  for (int i = 0; i < 12; ++i) hw.prepare_model(*blocks.emplace_back(256, 4, 704));
  const Tensor x = at::randn({8, setup.size(256), 256}, hw.device()).requires_grad_();
  const auto mask = hearth::AttentionMask::causal();
  std::array<Tensor, 2> grads;
  std::array<double, 2> peaks{};
  const auto run = [&](bool on) {
    hw.reset_peak_memory();
    const uint64_t before = hw.memory_stats().allocated;
    Tensor y = x;
    for (auto& block : blocks) y = on ? hearth::checkpoint(block, y, mask) : block(y, mask);
    y.square().mean().backward();  // From the second call on, the gradients are already there.
    grads.at(on ? 1 : 0) = std::exchange(x.mutable_grad(), {});
    peaks.at(on ? 1 : 0) = static_cast<double>(hw.memory_stats().peak - before) / (1 << 20);
  };
  compare(setup, "12 blocks, without and with checkpoints", {[&] { run(false); }},
          {[&] { run(true); }});
  check_same(grads[0], grads[1]);
  print_row("Their activations, in MiB", peaks[0], peaks[1]);
}

/// A step of a narrow MLP, whose activations have `rows` x 256 floats.
void memory_reuse(const Setup& setup, int64_t rows, Memory peers) {
  Allocators allocators(setup.config);
  std::vector<torch::nn::Linear> layers;
  for (int i = 0; i < 4; ++i) layers.emplace_back(i % 2 == 0 ? 64 : 256, i % 2 == 0 ? 256 : 64);
  const Tensor x = at::randn({rows, 64});
  std::array<Tensor, 2> losses;
  const auto step = [&](size_t who) {
    Tensor y = x;
    for (auto& layer : layers) y = at::gelu(layer(y));
    (losses.at(who) = y.square().mean()).backward();
  };
  compare(setup,
          c10::str("Memory reuse, MLP with activations of ", rows, " KiB",
                   peers == Memory::NoReuse ? ", against a manager without it" : ""),
          allocators.with(peers, [&] { step(0); }),
          allocators.with(Memory::Reuse, [&] { step(1); }));
  check_same(losses[0], losses[1]);
}

}  // namespace

int main(int argc, char** argv) {
  TORCH_CHECK(argc == 5, "usage: DEVICE THREADS SECONDS QUICK");
  const Setup setup{{.device = argv[1],
                     .precision = hearth::Precision::FP32,
                     .threads = std::stoi(argv[2]),
                     .log_level = hearth::LogLevel::Warning},
                    std::stod(argv[3]),
                    std::stoi(argv[4]) != 0};
  std::cout << "\n### Parts of a training run, in ms\n\n"
            << "| Work | LibTorch | Hearth | Ratio |\n|---|---|---|---|\n";
  for (const int64_t tensors : {1, 16, 256})
    adam(setup, tensors, 16384 / tensors, Memory::LibTorch);
  adam(setup, 16, 1024, Memory::Reuse);
  adam_floor(setup);
  gradient_checkpointing(setup);
  if (setup.config.device.name != "cpu") return 0;
  for (const int64_t rows : {65536, 16384, 4096, 1024, 256, 32})
    memory_reuse(setup, setup.size(rows), Memory::LibTorch);
  memory_reuse(setup, setup.size(65536), Memory::NoReuse);
}
