// Offsets past 2^32 in the graph, norm and FFN kernels, without the memory. A small problem is run
// as the last rows of a huge one: each array is given the address at which the huge one would
// start, and only the last blocks run. An offset that wraps misses the array.
#define HEARTH_GPU emulated_large
#define HEARTH_EMULATED_WAVE 32
#define HEARTH_EMULATED_ARCHITECTURE Plain
#define HEARTH_GPU_BACKEND "emulator/backend.hpp"

#include "aggregate/gpu_kernels.cuh"
#include "ffn/gpu_gate.cuh"
#include "gat/gpu_backward.cuh"
#include "gat/gpu_scores.cuh"
#include "graph/gpu_hubs.cuh"
#include "graph_attention/gpu_backward.cuh"
#include "graph_attention/gpu_forward.cuh"
#include "norm/gpu_backward.cuh"
#include "support/paths.hpp"

namespace hearth::testing {
namespace {

namespace card = kernels::gpu::emulated_large;

constexpr int64_t kRows = 32;
constexpr int kPack = 4;

/// Makes the arrays of a problem that has `skipped` rows before the `kRows` that exist.
class LastRows {
 public:
  explicit LastRows(int64_t skipped) : skipped_(skipped) { at::manual_seed(0); }

  [[nodiscard]] int64_t rows() const { return skipped_ + kRows; }
  [[nodiscard]] const std::vector<Tensor>& outputs() const { return outputs_; }

  /// For an array with `per_row` elements in each row.
  template <class T = void>
  T* start_of(const Tensor& tensor, double per_row) {
    kept_.push_back(tensor);
    const auto before = static_cast<uintptr_t>(skipped_ * per_row) * tensor.element_size();
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address lies outside every object.
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(tensor.data_ptr()) - before);
  }
  void* input(int64_t per_row) { return start_of(at::randn({kRows, per_row}), per_row); }
  void* parameter(int64_t size) { return start_of(at::randn({size}), 0); }
  void* output(double per_row) { return result(at::full({std::lround(kRows * per_row)}, NAN)); }
  void* result(const Tensor& initial) {
    return start_of(outputs_.emplace_back(initial), static_cast<double>(initial.numel()) / kRows);
  }

  template <class Kernel>
  void run(const Kernel& kernel, int64_t threads_per_row) const {
    const int threads = Kernel::threads(card::kWave);
    const auto blocks = kernels::ceil_div<int64_t>(kRows * threads_per_row, threads);
    card::launch_blocks(kernel, skipped_ * threads_per_row / threads, static_cast<int>(blocks),
                        threads, sizeof(typename Kernel::Shared), nullptr);
  }

 private:
  int64_t skipped_;
  std::vector<Tensor> kept_;
  std::vector<Tensor> outputs_;
};

void expect_the_same_far_away(void (*run)(LastRows&)) {
  LastRows alone(0);
  run(alone);
  LastRows far(int64_t{1} << 30);
  run(far);
  expect_all_close(far.outputs(), alone.outputs(), 0);
}

TEST(LargeOffsets, TheNormAndTheGate) {
  expect_the_same_far_away([](LastRows& last) {
    using namespace card::ffn;
    using namespace card::norm;
    constexpr int kWidth = 128;
    constexpr int kLanes = kWidth / kPack;
    card::norm::Problem norm{.rows = last.rows(),
                             .width = kWidth,
                             .x = last.input(kWidth),
                             .weight = last.parameter(kWidth),
                             .addend = last.input(kWidth),
                             .out = last.output(kWidth),
                             .sum = last.output(kWidth),
                             .grad_out = last.input(kWidth),
                             .weight_parts = last.output(double{kWidth} / kRowsPerPart)};
    last.run(NormForward<float, kPack>{{}, norm, kLanes}, kLanes);
    norm.out = last.output(kWidth);
    using Backward = NormBackward<float, kPack>;
    last.run(Backward{norm, Backward::team_width_for(kWidth)}, Backward::kThreads / kRowsPerPart);
    const Gate gate{.rows = last.rows(),
                    .hidden = kWidth,
                    .pre = last.input(2 * kWidth),
                    .out = last.result(at::randn({kRows, kWidth})),
                    .grad_pre = last.output(2 * kWidth)};
    last.run(ApplyGate<float, kPack>{{}, gate}, kLanes);
  });
}

constexpr int kHeads = 8;
constexpr int kChannels = 16;
constexpr int kFeatures = kHeads * kChannels;
constexpr int kGroup = kChannels / kPack;
constexpr int kDegree =
    2 * card::graph::kEdgesAtOnce;  // A short trip would read row 0, which is not there.

/// Random edges among the last rows. The same lists serve as both sides of the plan.
kernels::graph::Plan last_edges(LastRows& last) {
  const int64_t first = last.rows() - kRows;
  const Tensor offsets = at::arange(first, last.rows() + 1, at::kLong) * kDegree;
  const Tensor ends = at::randint(kRows, {kRows * kDegree}, at::kInt) + first;
  const auto shuffled_edges = [&] {
    return last.start_of<int64_t>(at::randperm(kRows * kDegree, at::kLong) + first * kDegree,
                                  kDegree);
  };
  const kernels::graph::Adjacency edges{.rows = last.rows(),
                                        .offsets = last.start_of<int64_t>(offsets, 1),
                                        .neighbors = last.start_of<int32_t>(ends, kDegree),
                                        .edge_ids = shuffled_edges()};
  return {edges, edges, shuffled_edges(), last.rows() * kDegree};
}

TEST(LargeOffsets, GatAggregation) {
  expect_the_same_far_away([](LastRows& last) {
    using namespace card::gat;
    const Adjacency edges = last_edges(last).by_target;
    const Problem p{.by_target = edges,
                    .by_source = edges,
                    .heads = kHeads,
                    .channels = kChannels,
                    .x = last.input(kFeatures),
                    .score_src = last.input(kHeads),
                    .score_dst = last.input(kHeads),
                    .edge_score = last.input(kDegree * kHeads),
                    .edge_weight = last.input(kDegree),
                    .dropout = {}};
    const Forward f{.out = last.output(kFeatures),
                    .stats = last.output(2 * kHeads),
                    .attention = last.output(kDegree * kHeads)};
    const Backward b{.grad_out = last.input(kFeatures),
                     .out = f.out,
                     .stats = f.stats,
                     .grad_attention = last.input(kDegree * kHeads),
                     .grad_x = last.output(kFeatures),
                     .grad_score_src = last.output(kHeads),
                     .grad_score_dst = last.output(kHeads),
                     .grad_edge_score = last.output(kDegree * kHeads),
                     .grad_edge_weight = last.output(kDegree * kHeads),
                     .records = last.output(4 * kHeads),
                     .edge_dz = last.output(kDegree * kHeads)};
    last.run(Aggregate<float, kPack>{{}, p, f}, kHeads * kGroup);
    last.run(WriteAttention{{}, p, f}, kHeads);
    last.run(WriteRecords<float, kPack>{{}, p, b, kGroup}, kHeads * kGroup);
    last.run(Propagate<float, kPack, kGroup>{{}, p, b, kGroup}, kHeads * kGroup);
    last.run(SumEdgeValues{{}, edges, {b.edge_dz, edges.edge_ids, kHeads, b.grad_score_dst}},
             kHeads);
  });
}

TEST(LargeOffsets, GatScores) {
  expect_the_same_far_away([](LastRows& last) {
    using namespace card::gat;
    const Scores p{.nodes = last.rows(),
                   .heads = kHeads,
                   .channels = kChannels,
                   .sides = 1,
                   .side = {{last.parameter(kFeatures), last.output(kHeads), last.input(kHeads)}},
                   .x = last.input(kFeatures),
                   .grad_x = last.output(kFeatures),
                   .vector_parts = last.output(double{kFeatures} / kScoreRows)};
    last.run(ScoresForward<float, kPack>{{}, p, kGroup}, kHeads * kGroup);
    last.run(ScoresBackward<float, kPack>{{}, p}, kHeads * kGroup / kScoreRows);
  });
}

TEST(LargeOffsets, SumsAndMaximaOfNeighbors) {
  expect_the_same_far_away([](LastRows& last) {
    using namespace card::aggregate;
    constexpr int kLanes = kFeatures / kPack;
    const Plan plan = last_edges(last);
    const void* x = last.input(kFeatures);
    const auto rows_from = [&](const void* features) {
      return Rows{.adjacency = plan.by_target,
                  .width = kFeatures,
                  .features = features,
                  .out = last.output(kFeatures)};
    };
    const Factors factors{last.input(kDegree), last.input(1), last.input(1)};
    last.run(Sum<float, kPack>{{}, rows_from(x), factors}, kLanes);
    const EdgeDots dots{.plan = plan,
                        .width = kFeatures,
                        .x = x,
                        .grad_out = last.input(kFeatures),
                        .factors = factors,
                        .dots = last.output(kDegree)};
    last.run(DotEdges<float, kPack>{{}, dots, kGroup}, kDegree * kGroup);
    const Rows maxima = rows_from(x);
    last.run(Max<float, kPack>{{}, maxima, {.of_rows = last.output(kFeatures)}}, kLanes);
    last.run(ShareMaxima<float, kPack>{{}, rows_from(maxima.out), {x, last.input(kFeatures)}},
             kLanes);
  });
}

template <card::graph_attention::Form F, bool Additive>
void run_graph_attention(LastRows& last) {
  using namespace card::graph_attention;
  constexpr int kEdgeDim = F == Form::General ? 3 : 0;
  constexpr int kLanes = kHeads * kGroup;
  const Problem p{.plan = last_edges(last),
                  .heads = kHeads,
                  .channels = kChannels,
                  .edge_dim = kEdgeDim,
                  .query = last.input(kFeatures),
                  .key = last.input(kFeatures),
                  .value = last.input(kFeatures),
                  .att = Additive ? last.parameter(kFeatures) : nullptr,
                  .edge_attr = last.input(kDegree * kEdgeDim),
                  .edge_projection = last.parameter(kEdgeDim * kFeatures),
                  .dropout = {}};
  const Forward f{.sums = {.out = last.output(kFeatures), .stats = last.output(kStats * kHeads)},
                  .attention = last.output(kDegree * kHeads)};
  const Backward b{.grad_out = last.input(kFeatures),
                   .out = f.sums.out,
                   .stats = f.sums.stats,
                   .grad_attention = last.input(kDegree * kHeads),
                   .attention_delta = {.sums = last.input(kHeads)},
                   .grad_query = last.output(kFeatures),
                   .grad_key = last.output(kFeatures),
                   .grad_value = Additive ? nullptr : last.output(kFeatures),
                   .att_parts = Additive ? last.output(kFeatures) : nullptr,
                   .edge_terms = last.output(kDegree * kEdgeTerms * kHeads)};
  const Slicing slicing{.group_width = kGroup, .slices = 1};
  last.run(Attend<float, kPack, F>{{}, p, f, slicing}, kLanes);
  last.run(FinishAttention{{}, p, f}, kDegree * kHeads);
  last.run(BackwardByTarget<float, kPack, F>{{}, p, b, slicing}, kLanes);
  last.run(BackwardBySource<float, kPack, F>{{}, p, b}, kLanes);
  const EdgeChunk all{.count = p.plan.edges,
                      .rows = last.result(at::randn({kRows, kDegree * kFeatures}))};
  last.run(EdgeGradients<float, kPack>{{}, p, b, all}, kDegree * kLanes);
}

TEST(LargeOffsets, GraphAttention) {
  using card::graph_attention::Form;
  expect_the_same_far_away(run_graph_attention<Form::DotProduct, /*Additive=*/false>);
  expect_the_same_far_away(run_graph_attention<Form::Additive, /*Additive=*/true>);
  expect_the_same_far_away(run_graph_attention<Form::General, /*Additive=*/false>);
  expect_the_same_far_away(run_graph_attention<Form::General, /*Additive=*/true>);
}

}  // namespace
}  // namespace hearth::testing
