// Nothing here was timed on a card. The shares follow from published speeds: the memory-efficient
// kernel has about half of FlashAttention-2's, and Hearth's kernels aim at three quarters.
#include "ops/attention/route.hpp"

#include "attention/params.hpp"

namespace hearth::detail {
namespace {

/// From here on, a kernel that does not split the keys leaves most of a card idle for few queries.
constexpr int64_t kManyKeys = 1024;

/// Above these shares of kept blocks, a kernel that does all blocks is expected to win.
constexpr double kShareAgainstFlashSpeed = 0.75;
constexpr double kShareWithoutMatrixUnits = 0.5;

/// Above this head size, LibTorch's choice of a kernel depends on whether gradients are needed.
constexpr int64_t kWidestGradIndependentChoice = 128;

bool has_few_queries(const AttentionFacts& facts) {
  return facts.queries <= kernels::attention::kFewQueries;
}

Peer find_peer(const AttentionFacts& facts) {
  if (facts.dropout_p >= 1) return Peer::None;
  const bool cuda = facts.platform == Platform::Cuda;
  const bool flash = facts.direct == Fused::Flash;
  switch (facts.bias ? MaskForm::General : facts.form) {
    case MaskForm::Dense:
      // cuDNN builds a graph for each pair of lengths, and decoding has a new pair for each token.
      if (facts.plain == Fused::Cudnn && flash && has_few_queries(facts)) return Peer::Flash;
      [[fallthrough]];
    case MaskForm::CausalTopLeft: return facts.plain != Fused::None ? Peer::Sdpa : Peer::None;
    case MaskForm::CausalBottomRight:
      if (flash) return Peer::Flash;
      if (facts.direct == Fused::Efficient) return Peer::Efficient;
      break;
    case MaskForm::Window:
      if (flash && cuda) return Peer::Flash;
      break;
    case MaskForm::General: break;
  }
  return facts.with_array != Fused::None ? Peer::SdpaWithArray : Peer::None;
}

bool hearth_wins_on_gpu(const AttentionFacts& facts, Peer peer) {
  const bool cuda = facts.platform == Platform::Cuda;
  if (peer == Peer::SdpaWithArray) {
    if (has_few_queries(facts)) return true;
    if (!facts.uses_matrix_units) return facts.kept_share <= kShareWithoutMatrixUnits;
    return (cuda && facts.with_array == Fused::Efficient) ||
           facts.kept_share <= kShareAgainstFlashSpeed;
  }
  if (!has_few_queries(facts) || facts.keys < kManyKeys) return false;
  // CUDA's flash kernel splits keys unless there is dropout, and packs heads for one query alone.
  const bool flash = peer == Peer::Flash || (peer == Peer::Sdpa && facts.plain == Fused::Flash);
  return !cuda || !flash || facts.dropout_p > 0 || (facts.group > 1 && facts.queries > 1);
}

bool is_preferred(const AttentionFacts& facts, Peer peer) {
  if (peer == Peer::None || facts.deterministic || facts.platform == Platform::Cpu) return false;
  if (facts.platform == Platform::CpuWithMatrixUnits || !facts.has_kernel) return true;
  // A checkpoint runs without gradients and then with them, and must draw the same mask twice.
  if (facts.dropout_p > 0 && facts.width > kWidestGradIndependentChoice) return false;
  return !hearth_wins_on_gpu(facts, peer);
}

}  // namespace

AttentionRoute route_attention(const AttentionFacts& facts) {
  const Peer peer = find_peer(facts);
  return {peer, is_preferred(facts, peer)};
}

}  // namespace hearth::detail
