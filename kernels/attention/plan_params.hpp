// What the GPU's planner is given: a mask as a short program for a stack machine.
//
// A cell is one block of queries by one block of keys, in one plane. Planning takes three steps, in
// none of which the host learns anything:
//   1. `mark` writes three flags for each cell.
//   2. The caller turns the flags into one prefix sum, which numbers the entries and patterns.
//   3. `list` writes each cell's entries and pattern at those numbers.
#pragma once

#include "attention/mask_rules.hpp"

namespace hearth::kernels::planning {

/// Pushes a rule's answer on a stack, or replaces the top two answers with their & or |.
struct Step {
  enum class Kind : uint8_t {
    Window,
    Periodic,
    Neighborhood,
    Global,
    Documents,
    Padding,
    Array,
    And,
    Or
  };

  Kind kind;
  union {
    Window window;
    Periodic periodic;
    Neighborhood neighborhood;
    Global global;
    Documents documents;
    Padding padding;
    Array array;
  };
};

inline constexpr int kMaxRules = 16;
inline constexpr int kMaxSteps = 2 * kMaxRules - 1;
/// Enough for `kMaxRules`, if the operand with more rules always comes first.
inline constexpr int kStackDepth = 5;

/// A mask at given lengths, all above zero.
struct Program {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int length;
  Step steps[kMaxSteps];

  [[nodiscard]] HEARTH_INLINE int64_t query_blocks() const {
    return ceil_div<int64_t>(queries, kBlock);
  }
  [[nodiscard]] HEARTH_INLINE int64_t key_blocks() const { return ceil_div<int64_t>(keys, kBlock); }
  [[nodiscard]] HEARTH_INLINE int64_t cells() const {
    return batch * heads * query_blocks() * key_blocks();
  }
};

/// The rows of the flags, each with one for every cell.
enum Flag : uint8_t {
  KeptByQuery,  ///< [planes, query blocks, key blocks]
  KeptByKey,    ///< [planes, key blocks, query blocks]
  Partial,      ///< In the order of the first.
  kFlags
};

/// So that the prefix sum of all flags fits 32 bits.
inline constexpr int64_t kMaxCells = int64_t{1} << 29;

/// The arrays of an `attention::Plan`, with room for at least what the mask needs. Spare entries
/// are set to block 0 and `kFull`, and spare patterns stay unwritten.
struct PlanArrays {
  struct Lists {
    int64_t* offsets;
    int32_t* blocks;
    int32_t* patterns;
  };

  Lists by_query;
  Lists by_key;
  uint64_t* bits;
  int64_t entry_room;  ///< At most the number of cells.
  int64_t pattern_room;
};

/// `expand` writes this many keys at a time.
inline constexpr int kKeysPerStore = 8;

struct Kernels {
  void (*mark)(const Program&, int32_t* flags, void* stream);
  void (*list)(const Program&, const int32_t* sums, const PlanArrays&, void* stream);
  /// Writes the first `rows` queries of each plane as bools, in rows that are padded to a multiple
  /// of `kKeysPerStore`.
  void (*expand)(const Program&, int64_t rows, uint8_t* keep, void* stream);
};

}  // namespace hearth::kernels::planning
