// Queries are matched in pairs, each with the one whose keys differ least. Those pairs are matched
// in the same way, and so on, like the heavy-edge matching of a multilevel graph partitioner. On a
// grid that gives square tiles in Z order, and under a dilation the queries of one remainder.
//
// Comparing all pairs would take quadratic time. Structured masks look the same from most queries,
// so a few samples tell at which distances similar queries lie, and only those are compared.
#include "ops/attention/query_order.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <optional>
#include <utility>

#include "attention/params.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kStrip;

/// Calls `visit(block, bits of a, bits of b)` for each block in which either set has a key.
template <class F>
void for_each_word(const KeySet& a, const KeySet& b, const F& visit) {
  auto other = b.begin();
  for (const KeyWord& word : a) {
    for (; other != b.end() && other->block < word.block; ++other)
      visit(other->block, uint64_t{0}, other->bits);
    const bool in_both = other != b.end() && other->block == word.block;
    visit(word.block, word.bits, in_both ? (other++)->bits : 0);
  }
  for (; other != b.end(); ++other) visit(other->block, uint64_t{0}, other->bits);
}

/// How many keys are in only one of the sets.
int64_t hamming_distance(const KeySet& a, const KeySet& b) {
  int64_t count = 0;
  for_each_word(a, b, [&](int32_t, uint64_t x, uint64_t y) { count += std::popcount(x ^ y); });
  return count;
}

KeySet union_of(const KeySet& a, const KeySet& b) {
  KeySet both;
  both.reserve(a.size());
  for_each_word(a, b,
                [&](int32_t block, uint64_t x, uint64_t y) { both.push_back({block, x | y}); });
  return both;
}

/// How many keys lie in the aligned strips that hold any of `keys`.
int64_t keys_in_strips(const KeySet& keys) {
  constexpr uint64_t kStripBits = (uint64_t{1} << kStrip) - 1;
  int64_t count = 0;
  for (const KeyWord& word : keys) {
    for (uint64_t bits = word.bits; bits != 0; bits >>= kStrip)
      count += (bits & kStripBits) != 0 ? kStrip : 0;
  }
  return count;
}

/// Three of `count` queries, from the first half.
std::array<int64_t, 3> sample_queries(int64_t count) {
  constexpr int kParts = 7;  // A prime, so that the samples seldom all lie on the edge of a grid.
  return {count / kParts, 2 * count / kParts, 3 * count / kParts};
}

/// The offsets from `query` to at most `count` later queries whose keys are most like its own.
std::vector<int32_t> offsets_of_nearest(const std::vector<KeySet>& rows, int64_t query,
                                        size_t count) {
  std::vector<std::pair<int64_t, int32_t>> by_distance;
  for (int32_t offset = 1; query + offset < std::ssize(rows); ++offset)
    by_distance.emplace_back(hamming_distance(rows[query], rows[query + offset]), offset);
  std::vector<int32_t> offsets(std::min(count, by_distance.size()));
  std::ranges::partial_sort(by_distance, by_distance.begin() + std::ssize(offsets));
  for (size_t k = 0; k < offsets.size(); ++k) offsets[k] = by_distance[k].second;
  return offsets;
}

/// The offsets from a few sample queries to the later ones that are most like them, ascending.
std::vector<int32_t> offsets_of_similar_queries(const std::vector<KeySet>& rows) {
  constexpr size_t kOffsetsPerSample = 6;
  std::vector<int32_t> offsets{1};
  for (const int64_t sample : sample_queries(std::ssize(rows))) {
    const std::vector<int32_t> nearest = offsets_of_nearest(rows, sample, kOffsetsPerSample);
    offsets.insert(offsets.end(), nearest.begin(), nearest.end());
  }
  std::ranges::sort(offsets);
  offsets.erase(std::ranges::unique(offsets).begin(), offsets.end());
  return offsets;
}

/// Groups of equally many queries, and the keys that each group sees.
class Groups {
 public:
  explicit Groups(const std::vector<KeySet>& rows)
      : offsets_(offsets_of_similar_queries(rows)), order_(rows.size()), keys_(rows) {
    std::iota(order_.begin(), order_.end(), 0);
  }

  /// Joins the groups in pairs. An odd one out goes after them, and takes no further part.
  void double_in_size() {
    free_group_of_.assign(order_.size(), kNone);
    for (int32_t group = 0; group < std::ssize(keys_); ++group) mark(group, group);
    std::vector<int32_t> order;
    std::vector<KeySet> keys;
    const auto append = [&](int32_t group) {
      order.insert(order.end(), members(group), members(group + 1));
    };
    int32_t waiting = kNone;  // It found no partner, and takes the next that finds none.
    for (int32_t group = 0; group < std::ssize(keys_); ++group) {
      if (free_group_of_[*members(group)] == kNone) continue;
      mark(group, kNone);
      int32_t partner = most_similar(group).value_or(kNone);
      if (partner == kNone) std::swap(partner, waiting);
      if (partner == kNone) {
        waiting = group;
        continue;
      }
      mark(partner, kNone);
      append(group);
      append(partner);
      keys.push_back(union_of(keys_[group], keys_[partner]));
    }
    if (waiting != kNone) append(waiting);
    std::ranges::copy(order, order_.begin());
    keys_ = std::move(keys);
    size_ *= 2;
  }

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] const std::vector<int32_t>& order() const { return order_; }

 private:
  static constexpr int32_t kNone = -1;

  [[nodiscard]] const int32_t* members(int32_t group) const {
    return order_.data() + group * size_;
  }

  void mark(int32_t group, int32_t value) {
    for (const int32_t* query = members(group); query != members(group + 1); ++query)
      free_group_of_[*query] = value;
  }

  /// Among the groups without a partner that lie at one of the offsets. Ties go to the earliest.
  [[nodiscard]] std::optional<int32_t> most_similar(int32_t group) {
    candidates_.clear();
    for (const int32_t* query = members(group); query != members(group + 1); ++query) {
      for (const int32_t offset : offsets_) {
        if (*query + offset >= std::ssize(order_)) break;
        const int32_t other = free_group_of_[*query + offset];
        if (other != kNone && std::ranges::find(candidates_, other) == candidates_.end())
          candidates_.push_back(other);
      }
    }
    std::optional<std::pair<int64_t, int32_t>> best;
    for (const int32_t other : candidates_) {
      const std::pair found{hamming_distance(keys_[group], keys_[other]), other};
      if (!best || found < *best) best = found;
    }
    return best ? std::optional(best->second) : std::nullopt;
  }

  std::vector<int32_t> offsets_;
  std::vector<int32_t> order_;  ///< The groups, and then the odd ones out, the largest first.
  std::vector<KeySet> keys_;
  int64_t size_ = 1;
  std::vector<int32_t> free_group_of_;  ///< For each query, or `kNone` once it has a partner.
  std::vector<int32_t> candidates_;
};

}  // namespace

bool has_no_structure(const std::vector<KeySet>& rows, double share) {
  return std::ranges::all_of(sample_queries(std::ssize(rows)), [&](int64_t sample) {
    KeySet of_neighbors = rows[sample];
    KeySet of_nearest = rows[sample];
    int64_t neighbor = sample;
    for (const int32_t offset : offsets_of_nearest(rows, sample, kStrip - 1)) {
      of_neighbors = union_of(of_neighbors, rows[++neighbor]);
      of_nearest = union_of(of_nearest, rows[sample + offset]);
    }
    const auto fewest_keys = static_cast<double>(hamming_distance(of_nearest, {}));
    return fewest_keys > share * static_cast<double>(keys_in_strips(of_neighbors));
  });
}

std::vector<int32_t> order_queries(const std::vector<KeySet>& rows) {
  Groups groups(rows);
  while (groups.size() < kernels::attention::kBlock) groups.double_in_size();
  return groups.order();
}

}  // namespace hearth::detail
