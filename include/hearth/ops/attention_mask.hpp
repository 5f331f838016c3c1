#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace hearth {

namespace detail {
class MaskRule;
struct MaskAccess;
}  // namespace detail

/// Where queries sit among the keys when the lengths differ.
enum class Alignment : std::uint8_t {
  BottomRight,  ///< The last query is at the last key, as when decoding: p = i + k_len - q_len.
  TopLeft,      ///< The first query is at the first key, as in PyTorch's `is_causal`: p = i.
};

/// What a neighbourhood does where it would reach past an edge of the grid.
enum class GridBorder : std::uint8_t {
  Clip,   ///< It is cut off, so that the query stays at its centre and sees fewer keys.
  Shift,  ///< It moves inwards, so that every query sees as many keys, as in NATTEN.
};

/// Which keys each query sees. Below, `p` is a query's position among the keys and `j` a key.
///
/// A mask is a rule, and fits any lengths that its own tensors allow. It copies its tensors and
/// never changes. For each pair of lengths it makes a plan: the list of the 64 x 64 blocks of
/// scores that it keeps. Copies are cheap and share their plans, and so do equal masks without
/// tensors. Make a mask with tensors once, and use it for all layers.
class HEARTH_API AttentionMask {
 public:
  /// Keeps everything.
  AttentionMask();

  /// `keep` is bool, and true keeps: [Lq, Lk], or [B, H, Lq, Lk] where any of the first three may
  /// be 1.
  AttentionMask(const at::Tensor& keep);  // NOLINT(google-explicit-constructor)

  /// Keeps j <= p, so that a query sees no later key.
  static AttentionMask causal(Alignment alignment = Alignment::BottomRight) {
    return window(std::nullopt, 0, alignment);
  }

  /// Keeps p - left <= j <= p + right, where no value means no bound. `window(255, 0)` is causal,
  /// over 256 keys.
  static AttentionMask window(std::optional<int64_t> left, std::optional<int64_t> right,
                              Alignment alignment = Alignment::BottomRight);

  /// Keeps the keys for which p - j is a multiple of `step`.
  static AttentionMask dilated(int64_t step);

  /// Keeps the last `width` keys of every `stride`, for all queries.
  static AttentionMask strided(int64_t stride, int64_t width = 1);

  /// The tokens are the cells of a grid that is `grid_width` wide, row by row, as an image's
  /// patches are. A query sees the `window_height` by `window_width` cells around its own, and both
  /// of those sizes are odd. Near an edge that rectangle is cut off, or with `GridBorder::Shift`
  /// moved inwards. The keys must fill whole rows of the grid, and there must be no more queries
  /// than keys.
  static AttentionMask neighborhood_2d(int64_t grid_width, int64_t window_height,
                                       int64_t window_width, GridBorder border = GridBorder::Clip);

  /// The tokens at these positions see all keys, and all queries see them.
  static AttentionMask global_tokens(std::vector<int64_t> positions);

  /// Keeps the keys for which p and j have the same id. `ids` holds integers, [Lk] or [B, Lk].
  static AttentionMask documents(const at::Tensor& ids);

  /// Keeps j < lengths[b]. `lengths` holds integers, [B]. On a GPU they are not checked, which
  /// would mean waiting for it: a length below 0 keeps no key, and one above Lk keeps all.
  static AttentionMask key_padding(const at::Tensor& lengths);

  /// Works like a mask from a tensor, with each entry of `layout` standing for a square of `size`
  /// by `size`.
  static AttentionMask blocks(const at::Tensor& layout, int64_t size);

  /// Returns the mask that keeps what both keep.
  [[nodiscard]] AttentionMask operator&(const AttentionMask& other) const;
  /// Returns the mask that keeps what either keeps.
  [[nodiscard]] AttentionMask operator|(const AttentionMask& other) const;

  /// Returns the share of entries kept, from 0 to 1.
  [[nodiscard]] double density(int64_t q_len, int64_t k_len) const;

  /// Returns the density, and a drawing of the first sample's first head, at most `size` characters
  /// a side.
  [[nodiscard]] std::string picture(int64_t q_len, int64_t k_len, int64_t size = 32) const;

  /// Returns the whole array on the CPU: bool [B, H, q_len, k_len], with 1 where B or H makes no
  /// difference.
  [[nodiscard]] at::Tensor to_dense(int64_t q_len, int64_t k_len) const;

  /// Returns the opaque plan for the registered op `hearth::sparse_attention`. A GPU makes its own,
  /// in the order of the current stream. The mask keeps its 16 newest plans, and those that a CUDA
  /// or HIP graph has captured. An older one is made again when it is needed.
  [[nodiscard]] std::vector<at::Tensor> plan(int64_t q_len, int64_t k_len,
                                             c10::Device device) const;

 private:
  friend struct detail::MaskAccess;
  struct State;
  explicit AttentionMask(std::shared_ptr<const detail::MaskRule> rule);
  std::shared_ptr<State> state_;
};

}  // namespace hearth
