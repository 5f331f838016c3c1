#include <hearth/distributed/data_parallel.hpp>
#include <torch/autograd.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <map>
#include <mutex>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using Devices = std::vector<c10::Device>;
using ::testing::UnorderedElementsAre;

const Devices kThreeCpus(3, c10::kCPU);

/// Notes which copy saw how many rows. Its clones share the notes.
struct Network : torch::nn::Cloneable<Network> {
  struct Notes {
    std::mutex mutex;
    std::map<const void*, int64_t> rows_by_weight;
    std::vector<at::ScalarType> types;
  };

  Network() { Network::reset(); }

  void reset() override {
    first = register_module("first", torch::nn::Linear(4, 5));
    second = register_module("second", torch::nn::Linear(5, 3));
    scale = register_buffer("scale", at::randn({3}));
  }

  Tensor forward(const Tensor& x) {
    TORCH_CHECK(x.isfinite().all().item<bool>(), "a row is not finite");
    const Tensor hidden = first(x).tanh();
    const std::scoped_lock lock(notes->mutex);
    notes->rows_by_weight[first->weight.data_ptr()] = x.size(0);
    notes->types.push_back(hidden.scalar_type());
    return second(hidden) * scale;
  }

  [[nodiscard]] std::vector<int64_t> rows_of_each_copy() const {
    std::vector<int64_t> rows;
    for (const auto& item : notes->rows_by_weight) rows.push_back(item.second);
    return rows;
  }

  torch::nn::Linear first = nullptr;
  torch::nn::Linear second = nullptr;
  Tensor scale;
  std::shared_ptr<Notes> notes = std::make_shared<Notes>();
};

void expect_same_gradients(const Tensor& split, const Tensor& whole,
                           const std::vector<Tensor>& leaves) {
  EXPECT_TRUE(close(split, whole));
  const Tensor weights = at::randn_like(whole);
  const auto actual = torch::autograd::grad({split}, leaves, {weights});
  const auto expected = torch::autograd::grad({whole}, leaves, {weights});
  for (size_t i = 0; i < leaves.size(); ++i) EXPECT_TRUE(close(actual[i], expected[i])) << i;
}

TEST(DataParallel, TakesTheManagersGpuFirstAndThenEachOtherDiscreteOne) {
  const auto gpu = [](int index) { return c10::Device(c10::kCUDA, index); };
  HardwareInfo machine;
  EXPECT_EQ(detail::parallel_devices(machine, c10::kCPU), Devices{c10::kCPU});
  machine.accelerators = {
      {.index = 0}, {.index = 1, .integrated = true}, {.index = 2}, {.index = 3}};
  EXPECT_EQ(detail::parallel_devices(machine, gpu(2)), (Devices{gpu(2), gpu(0), gpu(3)}));
  EXPECT_EQ(detail::parallel_devices(machine, c10::kCPU), Devices{c10::kCPU});
  machine.accelerators = {{.backend = Backend::Mps, .integrated = true}};
  const c10::Device mps(c10::kMPS, 0);
  EXPECT_EQ(detail::parallel_devices(machine, mps), Devices{mps});
}

TEST(DataParallel, ThreeCopiesGiveTheResultAndTheGradientsOfOne) {
  Network network;
  network.scale.requires_grad_();
  network.second->bias.requires_grad_(false);
  const Tensor x = at::randn({8, 4}).requires_grad_();
  const Tensor split = detail::run_on_devices(network, x, kThreeCpus);
  EXPECT_THAT(network.rows_of_each_copy(), UnorderedElementsAre(3, 3, 2));
  expect_same_gradients(
      split, network.forward(x),
      {x, network.first->weight, network.first->bias, network.second->weight, network.scale});
}

TEST(DataParallel, TakesASequentialWithNames) {
  torch::nn::Sequential layers({{"in", torch::nn::Linear(4, 4)}, {"out", torch::nn::Linear(4, 4)}});
  const Tensor x = at::randn({6, 4});
  expect_same_gradients(detail::run_on_devices(*layers, x, kThreeCpus), layers->forward(x),
                        layers->parameters());
}

TEST(DataParallel, FewRowsLeaveDevicesIdle) {
  Network network;
  const Tensor x = at::randn({2, 4});
  const Tensor split = detail::run_on_devices(network, x, kThreeCpus);
  EXPECT_THAT(network.rows_of_each_copy(), UnorderedElementsAre(1, 1));
  expect_same_gradients(split, network.forward(x), network.parameters());
}

TEST(DataParallel, TheCopiesRunWithoutAutocastAndKeepNoGrad) {
  Network network;
  const AutocastGuard autocast(c10::kCPU, Precision::BF16);
  const at::NoGradGuard no_grad;
  EXPECT_FALSE(detail::run_on_devices(network, at::randn({6, 4}), kThreeCpus).requires_grad());
  EXPECT_EQ(network.notes->types, std::vector(3, at::kFloat));
}

TEST(DataParallel, BuffersSeeTheFirstPart) {
  torch::nn::BatchNorm1d norm(torch::nn::BatchNormOptions(4).momentum(1.0));
  const Tensor x = at::randn({12, 4});
  detail::run_on_devices(*norm, x, kThreeCpus);
  EXPECT_TRUE(close(norm->running_mean, x.slice(0, 0, 4).mean(0)));
}

TEST(DataParallel, EachCopysScalarBecomesARow) {
  struct Sum : torch::nn::Cloneable<Sum> {
    void reset() override {}
    static Tensor forward(const Tensor& x) { return x.sum(); }
  } sum;
  EXPECT_TRUE(close(detail::run_on_devices(sum, at::arange(6), kThreeCpus), at::tensor({1, 5, 9})));
}

TEST(DataParallel, ACopysErrorReachesTheCaller) {
  Network network;
  const Tensor x = at::randn({6, 4});
  x[5].fill_(NAN);
  EXPECT_ERROR(detail::run_on_devices(network, x, kThreeCpus), "a row is not finite");
}

/// Under ./dev gpu-check, this uses every GPU of the machine.
TEST(DataParallel, TrainsOnTheManagersDevice) {
  const HardwareManager hw({.device = test_device(), .precision = Precision::FP32, .tf32 = false});
  const auto network = std::make_shared<Network>();
  hw.prepare_model(*network);
  const Tensor x = at::randn({16, 4});
  const Tensor split = data_parallel(hw, network, x);
  EXPECT_EQ(split.device(), hw.device());
  expect_same_gradients(split, network->forward(hw.prepare_data(x)), network->parameters());
}

}  // namespace
}  // namespace hearth::testing
