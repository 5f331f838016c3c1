// Rotary position embedding (Su et al., 2021).
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <cstdint>
#include <optional>

namespace hearth {

/// Which two channels of a head turn together. Weights that were trained with one layout give a
/// wrong model with the other, and nothing in them says which it was.
enum class RotaryPairs : std::uint8_t {
  Neighbors,  ///< Channels 2i and 2i + 1, as in the paper and in Meta's Llama code.
  Halves,     ///< Channels i and i + D / 2, as in Hugging Face's models.
};

/// Llama 3's stretching of the long wavelengths, for contexts longer than it was first trained on.
struct Llama3Scaling {
  double factor = 8;  ///< The lowest frequencies are divided by this.
  /// A pair that makes fewer turns than this within `original_context` is stretched fully.
  double low_frequency_factor = 1;
  /// A pair that makes more turns than this is left alone, and those in between are blended. It
  /// must be above `low_frequency_factor`.
  double high_frequency_factor = 4;
  int64_t original_context = 8192;  ///< The length in tokens that the model was first trained on.

  /// Two scalings are equal if all four numbers are.
  bool operator==(const Llama3Scaling&) const = default;
};

/// The options of `rotary_embedding`.
struct RotaryOptions {
  /// Pair i turns by `base^(-2i / D)` radians for each position. Hugging Face calls it
  /// `rope_theta`.
  double base = 10000;
  /// If set, it lowers the low frequencies that follow from `base`.
  std::optional<Llama3Scaling> scaling = std::nullopt;
  /// The position of each token: int64, [L], [1, L] or [B, L]. By default 0, 1, 2 and so on.
  at::Tensor positions = {};
  /// It is added to each position. With a cache, this is the number of tokens that it holds.
  int64_t offset = 0;
  /// Turns only the first so many heads and copies the others, so that packed queries, keys and
  /// values take one call. By default all.
  std::optional<int64_t> heads = std::nullopt;
  /// Radians for each position, [D / 2], in place of those from `base` and `scaling`. With fewer,
  /// only the first 2 * size channels turn.
  at::Tensor frequencies = {};
};

/// Turns each pair of channels of `x` [B, L, H, D] by its frequency times the token's position.
/// The result is contiguous, and backward saves nothing of `x`.
HEARTH_API at::Tensor rotary_embedding(const at::Tensor& x, RotaryPairs pairs,
                                       const RotaryOptions& options = {});

/// Returns `base^(-2i / head_size)` for each pair i, after `scaling`: [head_size / 2], on the CPU.
HEARTH_API at::Tensor rotary_frequencies(int64_t head_size, double base = 10000,
                                         const std::optional<Llama3Scaling>& scaling = std::nullopt,
                                         at::ScalarType dtype = at::kFloat);

}  // namespace hearth
