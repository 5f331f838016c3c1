// A layer's attention scores from its projected features, in one pass over them.
#include "ops/gat/scores.hpp"

#include "gat/params.hpp"
#include "ops/skeleton/op.hpp"

namespace hearth::detail {
namespace {

const OpName kGatScores("gat_scores");

/// The operands as dense arrays, kept alive for as long as a kernel reads them.
struct DenseScores {
  Tensor x;
  Tensor att_src;
  Tensor att_dst;

  [[nodiscard]] kernels::gat::Scores problem() const {
    return {.dtype = kernel_type(x.scalar_type()),
            .nodes = x.size(0),
            .heads = x.size(1),
            .channels = x.size(2),
            .sides = att_dst.defined() ? 2 : 1,
            .side = {{.vector = read_pointer(att_src)}, {.vector = read_pointer(att_dst)}},
            .x = read_pointer(x)};
  }
};

struct GatScores {
  Tensor x = {};
  Tensor att_src = {};
  Tensor att_dst = {};

  struct Results {
    Tensor score_src = {};
    Tensor score_dst = {};
  };

  static Signature<GatScores> signature() {
    return {.name = "gat_scores",
            .inputs = {{"x", &GatScores::x},
                       {"att_src", &GatScores::att_src},
                       {"att_dst", &GatScores::att_dst}},
            .attributes = {},
            .results = {{"score_src", &Results::score_src}, {"score_dst", &Results::score_dst}}};
  }

  /// The projection has already cast `x`, and the vectors are read in its accumulator type.
  void autocast() {}

  void check() const {
    const ArgumentCheck check("GATConv", "the projected x", x);
    check.rank("the projected x", x, 3, "[nodes, heads, channels]");
    const auto check_vectors = [&](const char* name, const Tensor& vectors) {
      check.placed(name, vectors);
      check.shape(name, vectors, {1, x.sym_size(1), x.sym_size(2)}, "one vector per head");
    };
    check_vectors("att_src", att_src);
    if (att_dst.defined()) check_vectors("att_dst", att_dst);
  }

  static std::string obstacle() { return {}; }

  [[nodiscard]] at::ScalarType sum_type() const { return accumulator_type(x.scalar_type()); }

  [[nodiscard]] Results composite() const {
    const at::ScalarType type = sum_type();
    const auto scores = [&](const Tensor& vectors) {
      return vectors.defined() ? x.to(type).mul(vectors.to(type)).sum(2) : Tensor();
    };
    return {scores(att_src), scores(att_dst)};
  }

  [[nodiscard]] Results empty_results(const at::TensorOptions& options) const {
    const auto scores = [&] {
      return new_buffer({x.sym_size(0), x.sym_size(1)}, options.dtype(sum_type()));
    };
    return {scores(), att_dst.defined() ? scores() : Tensor()};
  }

  static Families families() { return {Family::gat_scores}; }

  [[nodiscard]] DenseScores as_dense() const {
    return {dense(x, x.scalar_type()), dense(att_src, sum_type()), dense(att_dst, sum_type())};
  }

  void forward(const KernelLaunch& launch, const Results& results) const {
    if (x.numel() == 0) {
      for (const Tensor& scores : {results.score_src, results.score_dst}) {
        if (scores.defined()) scores.zero_();
      }
      return;
    }
    const DenseScores operands = as_dense();
    kernels::gat::Scores problem = operands.problem();
    auto& [src, dst] = problem.side;
    src.score = write_pointer(results.score_src);
    dst.score = write_pointer(results.score_dst);
    launch.kernels().gat_scores->forward(problem, launch.stream());
  }

  [[nodiscard]] GatScores backward(const KernelLaunch& launch,
                                   const Backward<GatScores>& given) const {
    if (x.numel() == 0) return {};
    const DenseScores operands = as_dense();
    kernels::gat::Scores problem = operands.problem();
    const Tensor grad_src = dense(given.grad.score_src, sum_type());
    const Tensor grad_dst = dense(given.grad.score_dst, sum_type());
    const Tensor grad_x = new_buffer(x.sym_sizes(), x.options());
    const auto part_count = kernels::ceil_div<int64_t>(problem.nodes, kernels::gat::kScoreRows);
    const Tensor parts = new_buffer({part_count, problem.sides, problem.heads, problem.channels},
                                    grad_src.options());
    auto& [src, dst] = problem.side;
    src.grad_score = read_pointer(grad_src);
    dst.grad_score = read_pointer(grad_dst);
    problem.grad_x = write_pointer(grad_x);
    problem.vector_parts = write_pointer(parts);
    launch.kernels().gat_scores->backward(problem, launch.stream());
    const auto sum_of_side = [&](int side) {
      return parts.select(1, side).sum(0, /*keepdim=*/true);
    };
    return {grad_x, sum_of_side(0), att_dst.defined() ? sum_of_side(1) : Tensor()};
  }

  /// It loads whole packs if this call does, and has more nodes than one partial sum takes.
  [[nodiscard]] TrialCall<GatScores> trial() const {
    constexpr int64_t kAlignedChannels = 24;
    constexpr int64_t kUnalignedChannels = 67;
    const int64_t channels =
        values_per_load(x, x.size(2)) > 1 ? kAlignedChannels : kUnalignedChannels;
    return {{channels}, [channels](TrialData& data) {
              constexpr int64_t kHeads = 3;
              return GatScores{data.input({kernels::gat::kScoreRows + 3, kHeads, channels}),
                               data.input({1, kHeads, channels}),
                               data.input({1, kHeads, channels})};
            }};
  }
};

const PrivateOps<GatScores> kGatScoresOps;

}  // namespace

std::tuple<Tensor, Tensor> gat_scores(const Tensor& x, const Tensor& att_src,
                                      const Tensor& att_dst) {
  auto [score_src, score_dst] = run_op(kGatScores, GatScores{x, att_src, att_dst});
  return {std::move(score_src), std::move(score_dst)};
}

}  // namespace hearth::detail
