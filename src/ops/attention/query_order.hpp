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

/// Whether, at a few sample queries, even the strip of the most similar queries would see more than
/// `share` of the keys that a strip computes in the given order. That is so for random masks, and
/// it is much cheaper to find out than an order is.
bool has_no_structure(const std::vector<KeySet>& rows, double share);

/// Orders the queries that see the keys `rows`, so that each aligned run of 2, 4 and so on up to 64
/// of them sees few keys in all. Returns indices into `rows`.
std::vector<int32_t> order_queries(const std::vector<KeySet>& rows);

}  // namespace hearth::detail
