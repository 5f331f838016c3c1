// Measures a checkpoint's memory beside training's, and its time beside a plain write. For Linux.
#include <fcntl.h>
#include <fmt/format.h>
#include <hearth/train/fused_adam.hpp>
#include <hearth/train/training_state.hpp>
#include <torch/nn/module.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <iostream>

namespace {

namespace fs = std::filesystem;
using Work = std::function<void()>;

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kWeights = 64;
constexpr int kRounds = 5;

/// The peak resident memory during `work`, in MiB.
double peak_of(const Work& work) {
  TORCH_CHECK(std::ofstream("/proc/self/clear_refs") << "5" << std::flush, "cannot reset the peak");
  work();
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  double kib = 0;
  TORCH_CHECK(status >> kib, "cannot read the peak");
  return kib / 1024;
}

double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void write_and_sync(const fs::path& path, const at::Tensor& block, int64_t bytes) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0666);
  while (bytes > 0) {
    const ssize_t count =
        write(file, block.const_data_ptr(), std::min<size_t>(bytes, block.nbytes()));
    TORCH_CHECK(count > 0, "cannot write ", path.string());
    bytes -= count;
  }
  TORCH_CHECK(fsync(file) == 0 && close(file) == 0, "cannot sync ", path.string());
}

template <class Optimizer>
struct Run {
  Run(hearth::HardwareManager& hw, int64_t mib)
      : optimizer(make_weights(mib)), step(hw, model, optimizer), state(step) {}

  void train() {
    for (int i = 0; i < 2; ++i) {
      step([&] {
        at::Tensor loss = at::zeros({});
        for (const at::Tensor& weight : model.parameters()) loss = loss + weight.dot(weight);
        return loss;
      });
    }
  }

  std::vector<at::Tensor> make_weights(int64_t mib) {
    for (int64_t i = 0; i < kWeights; ++i)
      model.register_parameter(c10::str('w', i), at::rand({mib * kMiB / kWeights / 4}));
    return model.parameters();
  }

  torch::nn::Module model;
  Optimizer optimizer;
  hearth::TrainStep step;
  hearth::TrainingState state;
};

template <class Optimizer>
void measure(const char* name, int64_t mib, const fs::path& folder) {
  hearth::HardwareManager hw({.device = "cpu", .log_level = hearth::LogLevel::Warning});
  const fs::path file = folder / "checkpoint.safetensors";
  auto run = std::make_unique<Run<Optimizer>>(hw, mib);
  const double training = peak_of([&] { run->train(); });
  const double saving = peak_of([&] { run->state.save(file); });
  const double reloading = peak_of([&] { run->state.load(file); });

  const auto bytes = static_cast<int64_t>(fs::file_size(file));
  std::vector<double> plain;
  std::vector<double> saves;
  for (int round = 0; round < kRounds; ++round) {
    fs::remove(file);
    plain.push_back(seconds_of([&] { write_and_sync(file, run->model.parameters()[0], bytes); }));
    fs::remove(file);
    saves.push_back(seconds_of([&] { run->state.save(file); }));
  }
  const at::Tensor expected = run->model.parameters().back().detach();
  run.reset();
  double resume_seconds = 0;
  const double resuming = peak_of([&] {
    run = std::make_unique<Run<Optimizer>>(hw, mib);
    resume_seconds = seconds_of([&] { run->state.load(file); });
  });
  TORCH_CHECK(run->model.parameters().back().equal(expected), "the resumed weights differ");
  fs::remove(file);
  std::cout
      << fmt::format(
             "| {} | {} | {:.2f}× | {:.2f}× | {:.2f}× | {:.2f} | {:.2f} | {:.2f}× | {:.2f} |\n",
             name, std::lround(training), saving / training, resuming / training,
             reloading / training, median(plain), median(saves), median(saves) / median(plain),
             resume_seconds)
      << std::flush;
}

}  // namespace

int main(int argc, char** argv) {
  TORCH_CHECK(argc == 3, "usage: MODEL_MIB FOLDER");
  const int64_t mib = std::stoll(argv[1]);
  std::cout << "\n### A checkpoint of " << mib
            << " MiB of weights\n\n| Optimizer | Training's peak, MiB | Saving | Resuming "
               "| Resuming over state | Write and sync, s | Save, s | Ratio | Resume, s |\n"
               "|---|---|---|---|---|---|---|---|---|\n";
  measure<torch::optim::AdamW>("AdamW", mib, argv[2]);
  measure<hearth::FusedAdamW>("FusedAdamW", mib, argv[2]);
}
