// The recorder on made-up kernels, and then on the ops. `./dev gpu-cost` reads what the latter
// record as properties of their tests.
#include <hearth/ops/aggregate.hpp>
#include <hearth/ops/attention.hpp>
#include <hearth/ops/gat.hpp>
#include <hearth/ops/graph_attention.hpp>
#include <hearth/ops/norm.hpp>
#include <hearth/ops/path.hpp>
#include <torch/autograd.h>

#include "emulator/device.hpp"
#include "emulator/recorder.hpp"
#include "ffn/params.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

using emulator::Access;
using emulator::KernelTraffic;
using emulator::MemoryRules;
using emulator::note_access;
using emulator::TrafficRecorder;

constexpr MemoryRules kNvidia{.wave = 32};
constexpr MemoryRules kCdna{.wave = 64, .interleaved_wide_reads = true};
constexpr MemoryRules kRdna3{.wave = 32, .interleaved_wide_reads = true};
constexpr int kMemoryBytes = 16384;

alignas(emulator::kSectorBytes) const std::array<char, kMemoryBytes> kGlobal{};

using Lane = std::function<void(int lane, const char* shared)>;

void run_threads(int threads, const Lane& body) {
  emulator::run_blocks(
      [&](int64_t, void* shared) { body(emulator::thread_index(), static_cast<char*>(shared)); }, 0,
      1, threads, kMemoryBytes);
}

KernelTraffic traffic_of(const MemoryRules& rules, const Lane& body, int waves = 1) {
  const TrafficRecorder recorder(rules);
  run_threads(waves * rules.wave, body);
  return recorder.kernels().begin()->second;
}

/// The bytes and the sectors of a kernel's stores.
using Stores = std::pair<int64_t, int64_t>;

Stores stores_of(const Lane& body, int waves = 1) {
  const auto stores = traffic_of(kNvidia, body, waves).stores;
  return {stores.bytes, stores.sectors};
}

void store_at(int offset, int bytes) { note_access(Access::Store, &kGlobal.at(offset), bytes); }

TEST(TrafficRecorder, CountsTheSectorsOfEachInstruction) {
  EXPECT_EQ(stores_of([](int lane, auto) { store_at(lane * 4, 4); }), Stores(128, 4));
  EXPECT_EQ(stores_of([](int lane, auto) { store_at(lane * 8, 2); }), Stores(64, 8));
  EXPECT_EQ(stores_of([](int, auto) { store_at(0, 4); }), Stores(4, 1));
  EXPECT_EQ(stores_of([](int, auto) { store_at(0, 4); }, /*waves=*/2), Stores(8, 2));
  // Two instructions, each of which uses half of every sector.
  EXPECT_EQ(stores_of([](int lane, auto) { store_at(lane * 32, 32); }), Stores(1024, 64));
}

TEST(TrafficRecorder, LanesMaySkipAnInstruction) {
  const auto odd_lanes_skip = [](int lane, auto) {
    if (lane % 2 == 0) store_at(lane * 2, 4);
    store_at(1024 + lane * 4, 4);
  };
  EXPECT_EQ(stores_of(odd_lanes_skip), Stores(64 + 128, 2 + 4));

  const auto odd_lanes_skip_a_turn = [](int lane, auto) {
    for (int turn = 0; turn < 2; ++turn) {
      if (turn == 1 || lane % 2 == 0) store_at(turn == 0 ? lane * 2 : 1024 + lane * 4, 4);
      emulator::rendezvous(kNvidia.wave, nullptr, nullptr);
    }
  };
  EXPECT_EQ(stores_of(odd_lanes_skip_a_turn), Stores(64 + 128, 2 + 4));
}

TEST(TrafficRecorder, AnExchangeInPartOfAWaveSplitsNoInstruction) {
  const auto in_pairs = [](int lane, auto) {
    store_at(lane * 4, 4);
    emulator::rendezvous(2, nullptr, nullptr);
  };
  EXPECT_EQ(stores_of(in_pairs), Stores(128, 4));
}

/// Cycles for each phase, where lane l touches `bytes` bytes at `offset(l)`.
double conflict_of(const MemoryRules& rules, Access kind, int bytes, int (*offset)(int)) {
  const KernelTraffic traffic = traffic_of(rules, [&](int lane, const char* shared) {
    note_access(kind, shared + offset(lane), bytes);
  });
  EXPECT_EQ(traffic.loads.bytes + traffic.stores.bytes, 0);
  const auto use = kind == Access::Store ? traffic.shared_writes : traffic.shared_reads;
  return static_cast<double>(use.cycles) / static_cast<double>(use.phases);
}

TEST(TrafficRecorder, CountsBankConflictsPhaseByPhase) {
  for (const MemoryRules& rules : {kNvidia, kCdna, kRdna3}) {
    EXPECT_EQ(conflict_of(rules, Access::Load, 4, [](int l) { return l * 4; }), 1);
    EXPECT_EQ(conflict_of(rules, Access::Load, 2, [](int l) { return l / 8 * 2; }), 1);
    EXPECT_EQ(conflict_of(rules, Access::Store, 4, [](int l) { return l * 128; }), 32);
    EXPECT_EQ(conflict_of(rules, Access::Load, 8, [](int l) { return l * 8; }), 1);
    EXPECT_EQ(conflict_of(rules, Access::Load, 8, [](int l) { return l * 16; }), 2);
    EXPECT_EQ(conflict_of(rules, Access::Load, 16, [](int l) { return l * 16; }), 1);
  }
  EXPECT_EQ(conflict_of(kNvidia, Access::LoadMatrices, 16, [](int l) { return l * 128; }), 8);
  EXPECT_EQ(conflict_of(kNvidia, Access::LoadMatrices, 16, [](int l) { return l * 144; }), 1);
}

TEST(TrafficRecorder, AmdReadsSixteenBytesInPhasesOfItsOwn) {
  // Lanes 0 and 20 are in one bank, and so are 4 and 16.
  const auto offset = [](int l) { return l % 16 * 144 + l / 16 % 2 * 64; };
  EXPECT_EQ(conflict_of(kNvidia, Access::Load, 16, offset), 1);
  EXPECT_EQ(conflict_of(kCdna, Access::Store, 16, offset), 1);
  EXPECT_EQ(conflict_of(kCdna, Access::Load, 16, offset), 2);
}

TEST(TrafficRecorder, TellsPassesFromCoverage) {
  const TrafficRecorder recorder(kNvidia);
  for (int pass = 0; pass < 3; ++pass)
    run_threads(kNvidia.wave, [](int lane, auto) { store_at(lane * 4, 4); });
  const auto first_half = recorder.in_range(Access::Store, kGlobal.data(), 64);
  EXPECT_EQ(first_half.bytes, 3 * 64);
  EXPECT_EQ(first_half.covered, 64);
  EXPECT_EQ(recorder.in_range(Access::Store, kGlobal.data(), kMemoryBytes).covered, 128);
  EXPECT_EQ(recorder.in_range(Access::Load, kGlobal.data(), kMemoryBytes).covered, 0);

  emulator::traffic_observer->on_allocation(kGlobal.data(), 64);
  EXPECT_EQ(recorder.in_range(Access::Store, kGlobal.data(), kMemoryBytes).covered, 64);
}

struct Card {
  const char* name;
  MemoryRules rules;
};

std::ostream& operator<<(std::ostream& out, const Card& card) { return out << card.name; }

class OpTraffic : public ::testing::TestWithParam<Card> {
 protected:
  struct Operand {
    const char* name;
    Access kind;
    Tensor tensor;
  };

  static Tensor input(at::IntArrayRef sizes, at::ScalarType dtype = at::kBFloat16) {
    return at::randn(sizes).mul(0.25).to(dtype).requires_grad_();
  }

  static std::vector<Tensor> gradients(const Tensor& out, const std::vector<Tensor>& inputs,
                                       const Tensor& grad_out) {
    return torch::autograd::grad({out}, inputs, {grad_out}, /*retain_graph=*/true);
  }

  /// Records `call`, which returns the tensors to report on. The op must have run before, so that
  /// its first-use check is over. Each property is a line of numbers.
  static void record(const std::string& name, const std::function<std::vector<Operand>()>& call) {
    const TrafficRecorder recorder(GetParam().rules);
    for (const auto& [operand, kind, tensor] : call()) {
      const auto size = static_cast<int64_t>(tensor.nbytes());
      const auto use = recorder.in_range(kind, tensor.const_data_ptr(), size);
      EXPECT_TRUE(tensor.isfinite().all().item<bool>()) << name << ": " << operand;
      RecordProperty(c10::str(kind == Access::Store ? "stored|" : "loaded|", name, "|", operand),
                     c10::str(size, " ", use.covered, " ", use.bytes, " ", use.sectors));
    }
    EXPECT_FALSE(recorder.kernels().empty()) << name << " launched no kernel";
    for (const auto& [kernel, k] : recorder.kernels()) {
      EXPECT_THAT(kernel, ::testing::StartsWith("hearth::kernels::gpu::emulated_"));
      EXPECT_THAT(kernel, ::testing::Not(HasSubstr("launch_blocks")));
      RecordProperty(
          c10::str("kernel|", name, "|", kernel),
          c10::Join(" ", std::vector<int64_t>{k.threads, k.shared_bytes, k.loads.bytes,
                                              k.loads.sectors, k.stores.bytes, k.stores.sectors,
                                              k.shared_reads.cycles, k.shared_reads.phases,
                                              k.shared_writes.cycles, k.shared_writes.phases}));
    }
  }

  static const kernels::KernelSet& kernel_set() {
    const std::string wanted = c10::str("emulated_", GetParam().name);
    for (const kernels::KernelSet* card : emulator::cards()) {
      if (card->name == wanted) return *card;
    }
    throw std::runtime_error("there is no card " + wanted);
  }

 private:
  emulator::ScopedCard card_{kernel_set()};
  PathGuard path_{Path::GpuKernel};
};

INSTANTIATE_TEST_SUITE_P(, OpTraffic,
                         ::testing::Values(Card{"sm80", kNvidia}, Card{"cdna", kCdna},
                                           Card{"rdna3", kRdna3}),
                         ::testing::PrintToStringParamName());

TEST_P(OpTraffic, Attention) {
  constexpr int64_t kTokens = 256;
  for (const int64_t head_size : {64, 128}) {
    const std::vector<int64_t> sizes{1, 1, kTokens, head_size};
    const std::vector in{input(sizes), input(sizes), input(sizes)};
    Tensor out = sparse_attention(in[0], in[1], in[2]);
    record(c10::str("attention forward ", head_size), [&]() -> std::vector<Operand> {
      out = sparse_attention(in[0], in[1], in[2]);
      return {{"out", Access::Store, out}};
    });
    record(c10::str("attention backward ", head_size), [&]() -> std::vector<Operand> {
      const auto grads = gradients(out, in, input(sizes).detach());
      return {{"dq", Access::Store, grads[0]},
              {"dk", Access::Store, grads[1]},
              {"dv", Access::Store, grads[2]}};
    });
  }
}

TEST_P(OpTraffic, Norm) {
  const std::vector<int64_t> sizes{128, 1024};
  const Tensor x = input(sizes);
  const Tensor weight = input({sizes[1]}, at::kFloat);
  const Tensor grad_out = input(sizes).detach();
  Tensor out = fused_rms_norm(x, weight);
  record("norm forward", [&]() -> std::vector<Operand> {
    out = fused_rms_norm(x, weight);
    return {{"x", Access::Load, x}, {"out", Access::Store, out}};
  });
  record("norm backward", [&]() -> std::vector<Operand> {
    return {{"x", Access::Load, x},
            {"grad_out", Access::Load, grad_out},
            {"grad_x", Access::Store, gradients(out, {x, weight}, grad_out)[0]}};
  });
}

constexpr int64_t kNodes = 64;

Graph regular_graph() {
  constexpr int64_t kDegree = 16;
  const Tensor edges = at::arange(kNodes * kDegree, at::kLong);
  const Tensor targets = edges.floor_divide(kDegree);
  return {at::stack({(targets + edges % kDegree * 3) % kNodes, targets}), kNodes};
}

TEST_P(OpTraffic, OtherGraphLayers) {
  const Graph graph = regular_graph();
  const Tensor x = input({kNodes, 4, 32}, at::kFloat);
  const Tensor query = input(x.sizes(), at::kFloat);
  const Tensor value = input(x.sizes(), at::kFloat);
  const Tensor rows = input({kNodes, 128}, at::kFloat);
  const auto both_ways = [](const std::string& name, const Tensor& source,
                            const std::function<Tensor()>& op) {
    Tensor out = op();
    record(name + " forward",
           [&]() -> std::vector<Operand> { return {{"out", Access::Store, out = op()}}; });
    record(name + " backward", [&]() -> std::vector<Operand> {
      return {{"grad_x", Access::Store, gradients(out, {source}, at::ones_like(out))[0]}};
    });
  };
  both_ways("gatv2", x, [&] { return gatv2_aggregate(x, query, value[0], graph).out; });
  both_ways("transformer", x, [&] { return transformer_aggregate(query, x, value, graph).out; });
  both_ways("mean", rows,
            [&] { return neighbor_aggregate(rows, graph, {.reduce = Aggregation::Mean}); });
  both_ways("max", rows,
            [&] { return neighbor_aggregate(rows, graph, {.reduce = Aggregation::Max}); });
}

TEST_P(OpTraffic, Gat) {
  const Graph graph = regular_graph();
  const std::vector in{input({kNodes, 4, 32}, at::kFloat), input({kNodes, 4}, at::kFloat),
                       input({kNodes, 4}, at::kFloat)};
  Tensor out = gat_aggregate(in[0], in[1], in[2], graph);
  record("gat forward", [&]() -> std::vector<Operand> {
    out = gat_aggregate(in[0], in[1], in[2], graph);
    return {{"out", Access::Store, out}};
  });
  record("gat backward", [&]() -> std::vector<Operand> {
    return {{"grad_x", Access::Store, gradients(out, in, at::ones_like(out))[0]}};
  });
}

// The FFN's kernels write tensors that its op never returns, so this test launches them itself.
TEST_P(OpTraffic, GateAndDualGemm) {
  constexpr int64_t kRows = 128;
  constexpr int64_t kHidden = 256;
  constexpr int64_t kWidth = 128;
  const Tensor x = input({kRows, kWidth}).detach();
  const Tensor weight = input({2 * kHidden, kWidth}).detach();
  const Tensor pre = x.new_empty({kRows, 2 * kHidden});
  const Tensor hidden = x.new_empty({kRows, kHidden});
  const Tensor grad_pre = at::empty_like(pre);
  const kernels::ffn::Kernels& ffn = *kernel_set().ffn;
  kernels::ffn::Gate gate{.dtype = kernels::DType::BFloat16,
                          .rows = kRows,
                          .hidden = kHidden,
                          .pre = pre.data_ptr(),
                          .out = hidden.data_ptr()};
  record("dual GEMM", [&]() -> std::vector<Operand> {
    kernel_set().dual_gemm->forward(
        {.gate = gate, .width = kWidth, .x = x.data_ptr(), .weight = weight.data_ptr()}, nullptr);
    return {{"pre", Access::Store, pre}, {"h", Access::Store, hidden}};
  });
  record("gate forward", [&]() -> std::vector<Operand> {
    ffn.gate(gate, nullptr);
    return {{"h", Access::Store, hidden}};
  });
  gate.grad_pre = grad_pre.data_ptr();
  record("gate backward", [&]() -> std::vector<Operand> {
    ffn.gate(gate, nullptr);
    return {{"h", Access::Store, hidden}, {"grad_pre", Access::Store, grad_pre}};
  });
}

}  // namespace
}  // namespace hearth::testing
