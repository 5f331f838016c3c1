// Plans a mask on the GPU, in the steps that plan_params.hpp lists. Each cell has a group of lanes,
// which share its 64 rows.
#include "attention/plan_params.hpp"
#include "platform/gpu/gpu.cuh"

namespace hearth::kernels::gpu::HEARTH_GPU::planning {
namespace {

using namespace kernels::planning;
using kernels::attention::kFull;
using kernels::attention::kPatternSides;

constexpr int kLanes = 16;

/// A whole program as one rule.
struct Mask {
  const Program& program;

  /// `ask(rule)` for each rule, joined by & and |. The top of the stack is always element 0, and
  /// the rest shift, since an array with a variable index would not stay in registers.
  template <class F>
  [[nodiscard]] HEARTH_INLINE uint64_t evaluate(const F& ask) const {
    uint64_t stack[kStackDepth] = {};
    for (int index = 0; index < program.length; ++index) {
      const Step& step = program.steps[index];
      if (step.kind == Step::Kind::And || step.kind == Step::Kind::Or) {
        stack[0] = step.kind == Step::Kind::And ? stack[0] & stack[1] : stack[0] | stack[1];
        for (int i = 1; i + 1 < kStackDepth; ++i) stack[i] = stack[i + 1];
        continue;
      }
      for (int i = kStackDepth - 1; i > 0; --i) stack[i] = stack[i - 1];
      switch (step.kind) {
        case Step::Kind::Window: stack[0] = ask(step.window); break;
        case Step::Kind::Periodic: stack[0] = ask(step.periodic); break;
        case Step::Kind::Neighborhood: stack[0] = ask(step.neighborhood); break;
        case Step::Kind::Global: stack[0] = ask(step.global); break;
        case Step::Kind::Documents: stack[0] = ask(step.documents); break;
        case Step::Kind::Padding: stack[0] = ask(step.padding); break;
        default: stack[0] = ask(step.array);
      }
    }
    return stack[0];
  }

  [[nodiscard]] HEARTH_INLINE Cover cover(const MaskPlane& plane, Span queries, Span keys) const {
    return static_cast<Cover>(evaluate(
        [&](const auto& rule) { return static_cast<uint64_t>(rule.cover(plane, queries, keys)); }));
  }

  [[nodiscard]] HEARTH_INLINE uint64_t row(const MaskPlane& plane, int64_t query, Span keys) const {
    return evaluate([&](const auto& rule) { return rule.row(plane, query, keys); });
  }
};

HEARTH_DEVICE MaskPlane plane_at(const Program& p, int64_t index) {
  return {p.queries, p.keys, index / p.heads, index % p.heads};
}

/// Where a cell lies, from its index in the order of `KeptByQuery`.
struct Cell {
  HEARTH_DEVICE Cell(const Program& p, int64_t index)
      : query_list(index / p.key_blocks()),
        query_block(query_list % p.query_blocks()),
        key_block(index % p.key_blocks()),
        key_list(query_list / p.query_blocks() * p.key_blocks() + key_block),
        index_by_key(key_list * p.query_blocks() + query_block),
        plane(plane_at(p, query_list / p.query_blocks())),
        queries(span_of(query_block, query_block + 1, p.queries)),
        keys(span_of(key_block, key_block + 1, p.keys)) {}

  int64_t query_list;
  int64_t query_block;
  int64_t key_block;
  int64_t key_list;
  int64_t index_by_key;
  MaskPlane plane;
  Span queries;
  Span keys;
};

/// One row of the flags, read from the prefix sum of all rows.
struct FlagCounts {
  const int32_t* sums;
  int64_t start;

  /// How many of the row's flags before `index` are set.
  [[nodiscard]] HEARTH_DEVICE int32_t before(int64_t index) const {
    return index == 0 ? 0 : sums[start + index - 1] - (start == 0 ? 0 : sums[start - 1]);
  }
  [[nodiscard]] HEARTH_DEVICE bool is_set(int64_t index) const {
    return before(index + 1) != before(index);
  }
};

struct MarkCells : FlatKernel {
  Program p;
  int32_t* flags;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t index = thread_in(block) / kLanes;
    if (index >= p.cells()) return;
    const LaneGroup lanes{kLanes};
    const Cell cell(p, index);
    const Mask mask{p};
    Cover cover = mask.cover(cell.plane, cell.queries, cell.keys);
    if (cover == Cover::Unknown) {
      bool keeps = false;
      bool drops = false;
      for (int i = lanes.rank(); i < cell.queries.size() && !(keeps && drops); i += kLanes) {
        const uint64_t word = pattern_word(mask, cell.plane, cell.queries, cell.keys, i);
        keeps = keeps || word != 0;
        drops = drops || word != bit_span(0, cell.keys.size() - 1);
      }
      const bool none = lanes.max(keeps ? 1 : 0) == 0;
      const bool all = lanes.max(drops ? 1 : 0) == 0;
      cover = cover_from(none, all);
    }
    if (lanes.rank() != 0) return;
    flags[KeptByQuery * p.cells() + index] = cover != Cover::Empty;
    flags[KeptByKey * p.cells() + cell.index_by_key] = cover != Cover::Empty;
    flags[Partial * p.cells() + index] = cover == Cover::Unknown;
  }
};

struct ListCells : FlatKernel {
  Program p;
  const int32_t* sums;
  PlanArrays out;

  /// Writes a cell's entry in the lists of one side, where it is cell `index`, and block `other`
  /// of `list`. It also clears spare entry `index`, if there is one.
  HEARTH_DEVICE void write(const PlanArrays::Lists& lists, Flag side, int64_t index, int64_t list,
                           int64_t other, int32_t pattern) const {
    const FlagCounts kept{sums, side * p.cells()};
    const int32_t entry = kept.before(index);
    const int32_t used = kept.before(p.cells());
    if (other == 0) lists.offsets[list] = entry;
    if (index == p.cells() - 1) lists.offsets[list + 1] = used;
    if (kept.is_set(index)) {
      lists.blocks[entry] = static_cast<int32_t>(other);
      lists.patterns[entry] = pattern;
    }
    if (index >= used && index < out.entry_room) {
      lists.blocks[index] = 0;
      lists.patterns[index] = kFull;
    }
  }

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t index = thread_in(block) / kLanes;
    if (index >= p.cells()) return;
    const int lane = LaneGroup{kLanes}.rank();
    const Cell cell(p, index);
    const FlagCounts partial{sums, Partial * p.cells()};
    const int32_t pattern = partial.is_set(index) ? partial.before(index) : kFull;
    if (lane == 0) {
      write(out.by_query, KeptByQuery, index, cell.query_list, cell.key_block, pattern);
      write(out.by_key, KeptByKey, cell.index_by_key, cell.key_list, cell.query_block, pattern);
    }
    if (pattern == kFull) return;
    uint64_t* words = out.bits + int64_t{pattern} * kPatternSides * kBlock;
    for (int i = lane; i < kBlock; i += kLanes)
      words[i] = pattern_word(Mask{p}, cell.plane, cell.queries, cell.keys, i);
  }
};

/// A thread for each key of each pattern.
struct TransposePatterns : FlatKernel {
  FlagCounts partial;
  int64_t cells;
  uint64_t* bits;

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t pattern = thread_in(block) / kBlock;
    if (pattern >= partial.before(cells)) return;
    const int key = thread_index() % kBlock;
    uint64_t* words = bits + pattern * kPatternSides * kBlock;
    uint64_t column = 0;
    for (int query = 0; query < kBlock; ++query) column |= (words[query] >> key & 1) << query;
    words[kBlock + key] = column;
  }
};

/// A thread for each store.
struct Expand : FlatKernel {
  Program p;
  int64_t rows;
  uint8_t* keep;

  [[nodiscard]] HEARTH_INLINE int64_t stores_per_row() const {
    return ceil_div<int64_t>(p.keys, kKeysPerStore);
  }
  [[nodiscard]] HEARTH_INLINE int64_t stores() const {
    return p.batch * p.heads * rows * stores_per_row();
  }

  HEARTH_DEVICE void operator()(int64_t block, Shared& /*shared*/) const {
    const int64_t index = thread_in(block);
    if (index >= stores()) return;
    const int64_t line = index / stores_per_row();
    const int64_t first = index % stores_per_row() * kKeysPerStore;
    const uint64_t word = Mask{p}.row(plane_at(p, line / rows), line % rows,
                                      {first, kernels::min(first + kKeysPerStore, p.keys) - 1});
    Pack<uint8_t, kKeysPerStore> bools;
    HEARTH_UNROLL
    for (int i = 0; i < kKeysPerStore; ++i) bools[i] = word >> i & 1;
    store_pack(keep + index * kKeysPerStore, bools);
  }
};

void mark(const Program& p, int32_t* flags, void* stream) {
  launch_threads(MarkCells{{}, p, flags}, p.cells() * kLanes, stream);
}

void list(const Program& p, const int32_t* sums, const PlanArrays& out, void* stream) {
  launch_threads(ListCells{{}, p, sums, out}, p.cells() * kLanes, stream);
  launch_threads(TransposePatterns{{}, {sums, Partial * p.cells()}, p.cells(), out.bits},
                 out.pattern_room * kBlock, stream);
}

void expand(const Program& p, int64_t rows, uint8_t* keep, void* stream) {
  const Expand kernel{{}, p, rows, keep};
  launch_threads(kernel, kernel.stores(), stream);
}

}  // namespace
}  // namespace hearth::kernels::gpu::HEARTH_GPU::planning

namespace hearth::kernels::gpu::HEARTH_GPU {

const kernels::planning::Kernels& planning_kernels() {
  static const kernels::planning::Kernels table{planning::mark, planning::list, planning::expand};
  return table;
}

}  // namespace hearth::kernels::gpu::HEARTH_GPU
