// Divides the forward pass among thread blocks, and launches it.
#include "attention/gpu_forward.cuh"
#include "attention/gpu_launch.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::attention {
namespace {

/// With few queries, the keys are split until there are about this many thread blocks, a few for
/// each multiprocessor of a large card. It is the same on all cards, and so is the order of sums.
constexpr int64_t kWantedBlocks = 512;
constexpr int64_t kMostSplits = 64;
/// A shorter part costs more to write and merge than it saves.
constexpr int64_t kLeastKeyBlocksInSplit = 4;

bool has_few_queries(const Problem& p) { return p.queries <= kFewQueries; }

/// Heads can share a block if they share their keys and their mask.
int packed_heads(const Problem& p) {
  return has_few_queries(p) && p.plan.heads == 1 ? static_cast<int>(p.group()) : 1;
}

int split_count(const Problem& p) {
  if (!has_few_queries(p)) return 1;
  const int64_t packed = packed_heads(p);
  const int64_t blocks = p.batch * p.heads / packed * ceil_div<int64_t>(packed * p.queries, kBlock);
  const int64_t wanted = min(ceil_div(kWantedBlocks, blocks), kMostSplits);
  return static_cast<int>(max<int64_t>(min(wanted, p.key_blocks() / kLeastKeyBlocksInSplit), 1));
}

template <class Kernel>
void launch_pass(const Problem& p, const Forward& f, void* stream) {
  const Architecture card = architecture();
  const AttentionShape shape = Kernel::shape(card);
  const int packed = packed_heads(p);
  const ForwardGrid grid{.slices = ceil_div(static_cast<int>(p.width), shape.columns),
                         .splits = split_count(p),
                         .row_blocks = ceil_div(packed * static_cast<int>(p.queries), shape.rows()),
                         .packed_heads = packed};
  launch(Kernel{{}, p, f, Factors::of(p), grid},
         p.batch * p.heads / packed * grid.row_blocks * grid.splits * grid.slices,
         Kernel::shared_bytes(card), stream);
  if (grid.splits == 1) return;
  using Merge = ForwardMerge<typename Kernel::S>;
  launch_threads(Merge{{}, p, f, Factors::of(p), grid.splits},
                 p.batch * p.heads * p.queries * p.width / Merge::kPack, stream);
}

}  // namespace

int64_t forward_scratch_size(const Problem& p) {
  const int splits = split_count(p);
  return splits > 1 ? splits * p.batch * p.heads * p.queries * (p.width + kStats) : 0;
}

void forward(const Problem& p, const Forward& f, void* stream) {
  with_variant(p, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    if (has_few_queries(p)) return launch_pass<ForwardPass<T, Width, true>>(p, f, stream);
    launch_pass<ForwardPass<T, Width, false>>(p, f, stream);
  });
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU::attention
