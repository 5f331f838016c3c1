// An order of queries in which neighbours see nearly the same keys.
#pragma once

#include <cstdint>
#include <vector>

namespace hearth::detail {

/// The keys that are seen in one block of keys, with a bit for each.
struct KeyWord {
  int32_t block;
  uint64_t bits;
};

/// A set of keys, as its words that are not zero, in ascending order.
using KeySet = std::vector<KeyWord>;

/// Orders the queries that see the keys `rows`, so that each aligned run of 2, 4 and so on up to 64
/// of them sees few keys in all. Returns indices into `rows`.
std::vector<int32_t> order_queries(const std::vector<KeySet>& rows);

}  // namespace hearth::detail
