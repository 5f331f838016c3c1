// C = A B + addend for large matrices, blocked as in Goto and van de Geijn (2008) and BLIS.
//
// A task is a rectangle of C. It packs a block of B into the L2 cache, widening half precision on
// the way, and takes strips of A past it. Rows of A that are dense are read in place. The blocks of
// the depth depend on the depth alone, so the number of threads does not change the result.
#pragma once

#include "platform/cpu/parallel.hpp"
#include "product/cpu_packing.hpp"
#include "product/params.hpp"

namespace hearth::kernels::cpu::HEARTH_ISA {

/// Half of the L2 cache of the processors that have these vectors.
inline constexpr int64_t kPackedBlockFloats =
    (kVectorBytes == 64 ? 512 : 256) * 1024 / sizeof(float);
inline constexpr int64_t kMostBlockDepth = 768;
inline constexpr int64_t kMostTaskRows = 1024;

/// The microkernel's operands, from the start of a tile.
struct GemmTile {
  int64_t depth;
  const float* a;
  int64_t a_row;
  int64_t a_column;
  const float* next_a;  ///< The next strip, which has the same strides.
  const float* panel;
  const float* addend;
  int64_t addend_row;
  float* c;
  int64_t c_row;
  int64_t columns;
};

template <int Rows, int Vectors>
[[gnu::noinline]] void gemm_microkernel(const GemmTile& given) {
  constexpr int W = kLanes<float>;
  const GemmTile t = given;  // A local copy, which no store can alias.
  Vec<float> acc[Rows][Vectors] = {};
  const float* a = t.a;
  const float* b = t.panel;
  const auto step = [&]() __attribute__((always_inline)) {
    Vec<float> b_vectors[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b_vectors[v] = load<W>(b + v * W);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const float factor = a[r * t.a_row];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) acc[r][v] += factor * b_vectors[v];
    }
    a += t.a_column;
    b += kPanelColumns;
  };
  // Between runs of steps it asks for the next strip of A, and for one row of what it will write.
  const int64_t line_stride = t.a_column == 1 ? t.a_row : kFloatsPerLine;
  int64_t k = 0;
  for (int64_t run = 0; k + kFloatsPerLine <= t.depth; k += kFloatsPerLine, ++run) {
#pragma GCC unroll 6
    for (int r = 0; r < kStripRows; ++r) prefetch(t.next_a + k * t.a_column + r * line_stride);
    if (run < Rows) {
      prefetch_run(t.c + run * t.c_row, Vectors * W);
      if (t.addend != nullptr) prefetch_run(t.addend + run * t.addend_row, Vectors * W);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kFloatsPerLine; ++i) step();
  }
  for (; k < t.depth; ++k) step();

#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    float* const c = t.c + r * t.c_row;
    const float* const addend = t.addend != nullptr ? t.addend + r * t.addend_row : nullptr;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      if (v + 1 < Vectors || t.columns == Vectors * W) {
        store(c + v * W, addend != nullptr ? acc[r][v] + load<W>(addend + v * W) : acc[r][v]);
        continue;
      }
      float sums[W];
      store(sums, acc[r][v]);
      for (int64_t j = v * W; j < t.columns; ++j)
        c[j] = addend != nullptr ? sums[j % W] + addend[j] : sums[j % W];
    }
  }
}

/// Calls the microkernel of the tile's size.
template <int Rows = kStripRows, int Vectors = kTileVectors>
HEARTH_INLINE void gemm_tile(const GemmTile& tile, int64_t rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return gemm_tile<Rows - 1, Vectors>(tile, rows);
  }
  if constexpr (Vectors > 1) {
    if (tile.columns <= (Vectors - 1) * kLanes<float>)
      return gemm_tile<Rows, Vectors - 1>(tile, rows);
  }
  gemm_microkernel<Rows, Vectors>(tile);
}

/// The size of each of the fewest equal parts of `size` that are at most about `most`.
HEARTH_INLINE int64_t even_part(int64_t size, int64_t most, int64_t multiple) {
  return round_up(ceil_div(size, ceil_div(size, most)), multiple);
}

/// How a product is divided.
struct GemmBlocking {
  /// One task with one block.
  GemmBlocking(int64_t rows, int64_t columns, int64_t depth)
      : packs_a(true),
        depth(depth),
        task_rows(round_up<int64_t>(rows, kStripRows)),
        task_columns(columns),
        block_columns(round_up<int64_t>(columns, kPanelColumns)) {}

  explicit GemmBlocking(const product::Gemm& p)
      : packs_a(p.a_column != 1), depth(even_part(p.depth, kMostBlockDepth, kFloatsPerLine)) {
    // Of the grids that give each thread as many tasks, this takes the one with the least work.
    const int64_t threads = thread_count();
    const int64_t least_down = ceil_div(p.rows, kMostTaskRows);
    const int64_t tasks = round_up(least_down, threads);
    double least_cost = 0;
    for (int64_t down = least_down; down <= tasks; ++down) {
      const int64_t rows = round_up<int64_t>(ceil_div(p.rows, down), kStripRows);
      const int64_t columns = round_up<int64_t>(ceil_div(p.columns, tasks / down), kLanes<float>);
      // Fetching and packing a value takes about as long as one vector's multiply-add.
      const double cost = static_cast<double>(rows * columns) / kLanes<float> +
                          static_cast<double>(columns + (packs_a ? rows : 0));
      if (down > least_down && cost >= least_cost) continue;
      least_cost = cost;
      task_rows = rows;
      task_columns = columns;
    }
    const int64_t most_columns = kPackedBlockFloats / depth / kPanelColumns * kPanelColumns;
    block_columns = even_part(task_columns, most_columns, kPanelColumns);
  }

  [[nodiscard]] int64_t scratch_per_thread() const {
    return depth * (block_columns + (packs_a ? task_rows : 0));
  }

  bool packs_a;
  int64_t depth;  ///< Of a block.
  int64_t task_rows = 0;
  int64_t task_columns = 0;
  int64_t block_columns = 0;
};

/// Memory that the microkernels fetch ahead of its use, in place of their next strip of A.
struct Upcoming {
  struct Range {
    const float* next = nullptr;
    int64_t left = 0;
  };

  /// The start of the next `count` values, or `otherwise` once there are none.
  HEARTH_INLINE const float* take(int64_t count, const float* otherwise) {
    Range& range = ranges[ranges[0].left > 0 ? 0 : 1];
    if (range.left <= 0) return otherwise;
    const float* start = range.next;
    range.next += min(count, range.left);
    range.left -= count;
    return start;
  }

  Range ranges[2];
};

/// The rectangle of C that starts at `first_row` and `first_column`.
inline void gemm_task(const product::Gemm& p, const GemmBlocking& blocking, int64_t first_row,
                      int64_t first_column, float* scratch, Upcoming upcoming = {}) {
  const int64_t rows = min(blocking.task_rows, p.rows - first_row);
  const int64_t end_column = min(first_column + blocking.task_columns, p.columns);
  float* const strips = scratch + blocking.depth * blocking.block_columns;
  for (int64_t k = 0; k < p.depth; k += blocking.depth) {
    const int64_t depth = min(blocking.depth, p.depth - k);
    const float* a = p.a + first_row * p.a_row + k * p.a_column;
    GemmTile tile{};
    tile.depth = depth;
    tile.a_row = blocking.packs_a ? 1 : p.a_row;
    tile.a_column = blocking.packs_a ? kStripRows : 1;
    tile.c_row = p.c_row;
    if (blocking.packs_a) {
      pack_strips(a, p.a_column, rows, depth, strips);
      a = strips;
    }
    const int64_t a_per_row = blocking.packs_a ? depth : p.a_row;
    const float* const addend = k == 0 ? p.addend : p.c;
    tile.addend_row = k == 0 ? p.addend_row : p.c_row;

    for (int64_t column = first_column; column < end_column; column += blocking.block_columns) {
      const Panels panels{scratch, depth, min(blocking.block_columns, end_column - column)};
      with_type(p.b_type, [&]<class T>(T) {
        if constexpr (!std::is_same_v<T, double>) {
          const T* b = static_cast<const T*>(p.b) + k * p.b_row + column * p.b_column;
          pack_panels(b, p.b_row, p.b_column, panels);
        }
      });
      for (int64_t row = 0; row < rows; row += kStripRows) {
        tile.a = a + row * a_per_row;
        const float* next_strip = row + kStripRows < rows ? tile.a + kStripRows * a_per_row : a;
        for (int64_t j = 0; j < panels.columns; j += kPanelColumns) {
          tile.next_a = j / kPanelColumns % 2 == 0 ? upcoming.take(depth * kStripRows, next_strip)
                                                   : next_strip;
          tile.panel = panels.at(0, j);
          tile.columns = min<int64_t>(kPanelColumns, panels.columns - j);
          tile.c = p.c + (first_row + row) * p.c_row + column + j;
          tile.addend = addend != nullptr
                            ? addend + (first_row + row) * tile.addend_row + column + j
                            : nullptr;
          gemm_tile(tile, rows - row);
        }
      }
    }
  }
}

inline int64_t blocked_scratch_size(const product::Gemm& p) {
  return thread_count() * GemmBlocking(p).scratch_per_thread();
}

inline void blocked_gemm(const product::Gemm& p) {
  const GemmBlocking blocking(p);
  const int64_t across = ceil_div(p.columns, blocking.task_columns);
  parallel_row_tasks(ceil_div(p.rows, blocking.task_rows) * across, [&](int64_t task, int thread) {
    gemm_task(p, blocking, task / across * blocking.task_rows,
              task % across * blocking.task_columns,
              p.scratch + thread * blocking.scratch_per_thread());
  });
}

}  // namespace hearth::kernels::cpu::HEARTH_ISA
