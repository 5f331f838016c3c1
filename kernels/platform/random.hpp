// The counter-based generator behind every dropout mask, on every path.
//
// An element is named by a row and a column. Each is hashed with the seed into a 32-bit key, and
// the element's bits are a hash of the two keys. Keys are reused along a row or a column, which
// leaves two multiplications per element.
#pragma once

#include "platform/scalar.hpp"

namespace hearth::kernels {

inline constexpr uint32_t kMixFirst = 0x85ebca6bU;
inline constexpr uint32_t kMixSecond = 0xc2b2ae35U;

/// A bijection on 32 bits with full avalanche, with MurmurHash3's constants. `U` may be a vector.
template <class U>
HEARTH_INLINE U mix(U x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 13)) * kMixSecond;
  return x ^ (x >> 16);
}

/// A dropout rate in the form that kernels use.
struct DropoutRate {
  const int64_t* seed = nullptr;  ///< On the kernel's device. Null turns dropout off.
  uint32_t threshold = 0;         ///< Elements whose bits are below this are dropped.
  double scale = 1;               ///< Multiplies the elements that stay: 1 / (1 - p), 0 for p = 1.
};

class DropoutMask {
 public:
  HEARTH_INLINE explicit DropoutMask(const DropoutRate& rate) : threshold_(rate.threshold) {
    const auto seed = static_cast<uint64_t>(rate.seed != nullptr ? *rate.seed : 0);
    low_ = static_cast<uint32_t>(seed);
    high_ = static_cast<uint32_t>(seed >> 32);
  }

  [[nodiscard]] HEARTH_INLINE uint32_t row_key(int64_t row) const {
    const auto upper = static_cast<uint32_t>(static_cast<uint64_t>(row) >> 32);
    return mix(mix(static_cast<uint32_t>(row) ^ low_) + upper + high_);
  }

  [[nodiscard]] HEARTH_INLINE uint32_t column_key(int64_t column) const {
    return mix(static_cast<uint32_t>(column) + ~high_);
  }

  /// Whether the element stays, given `row_key ^ column_key`. `U` may be a vector.
  template <class U>
  [[nodiscard]] HEARTH_INLINE auto keeps(U keys) const {
    return mix(keys) >= threshold_;
  }

 private:
  uint32_t low_;
  uint32_t high_;
  uint32_t threshold_;
};

}  // namespace hearth::kernels
