// Nothing here was timed on a card. The shares follow from published speeds: the memory-efficient
// kernel has about half of FlashAttention-2's, and Hearth's kernels aim at three quarters.
#include "ops/attention/route.hpp"

#include "attention/params.hpp"

namespace hearth::detail {
namespace {

/// From here on, a kernel that does not split the keys leaves most of a card idle for few queries.
constexpr int64_t kManyKeys = 1024;

/// Above these shares of kept blocks, a kernel that does all blocks is expected to win.
constexpr double kShareAgainstFlashClass = 0.75;
constexpr double kShareWithoutMatrixUnits = 0.5;

/// Above this head size, LibTorch's choice of a kernel depends on whether gradients are needed.
constexpr int64_t kWidestSteadyChoice = 128;

bool has_few_queries(const AttentionFacts& f) {
  return f.queries <= kernels::attention::kFewQueries;
}

Peer find_peer(const AttentionFacts& f) {
  if (f.dropout_p >= 1) return Peer::None;
  const bool cuda = f.platform == Platform::Cuda;
  const bool flash = f.direct == Fused::Flash;
  switch (f.bias ? MaskForm::General : f.form) {
    case MaskForm::Dense:
      // cuDNN builds a graph for each pair of lengths, and decoding has a new pair for each token.
      if (f.plain == Fused::Cudnn && flash && has_few_queries(f)) return Peer::Flash;
      [[fallthrough]];
    case MaskForm::CausalTopLeft: return f.plain != Fused::None ? Peer::Sdpa : Peer::None;
    case MaskForm::CausalBottomRight:
      if (flash) return Peer::Flash;
      if (f.direct == Fused::Efficient) return Peer::Efficient;
      break;
    case MaskForm::Window:
      if (flash && cuda) return Peer::Flash;
      break;
    case MaskForm::General: break;
  }
  return f.with_array != Fused::None ? Peer::SdpaWithArray : Peer::None;
}

bool hearth_wins_on_gpu(const AttentionFacts& f, Peer peer) {
  const bool cuda = f.platform == Platform::Cuda;
  if (peer == Peer::SdpaWithArray) {
    if (has_few_queries(f)) return true;
    if (!f.uses_matrix_units) return f.kept_share <= kShareWithoutMatrixUnits;
    return (cuda && f.with_array == Fused::Efficient) || f.kept_share <= kShareAgainstFlashClass;
  }
  if (!has_few_queries(f) || f.keys < kManyKeys) return false;
  // CUDA's flash kernel splits keys unless there is dropout, and packs heads for one query alone.
  const bool flash = peer == Peer::Flash || (peer == Peer::Sdpa && f.plain == Fused::Flash);
  return !cuda || !flash || f.dropout_p > 0 || (f.group > 1 && f.queries > 1);
}

bool is_preferred(const AttentionFacts& f, Peer peer) {
  if (peer == Peer::None || f.deterministic || f.platform == Platform::Cpu) return false;
  if (f.platform == Platform::CpuWithMatrixUnits || !f.has_kernel) return true;
  // A checkpoint runs without gradients and then with them, and must draw the same mask twice.
  if (f.dropout_p > 0 && f.width > kWidestSteadyChoice) return false;
  return !hearth_wins_on_gpu(f, peer);
}

}  // namespace

AttentionRoute route_attention(const AttentionFacts& facts) {
  const Peer peer = find_peer(facts);
  return {peer, is_preferred(facts, peer)};
}

}  // namespace hearth::detail
