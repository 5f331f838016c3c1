// Which of LibTorch's attention kernels takes a call, and whether it is expected to beat Hearth's.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <optional>

namespace hearth::detail {

enum class Platform : std::uint8_t { Cpu, CpuWithMatrixUnits, Cuda, Rocm };

/// What a mask is, once the queries without keys and the keys without queries are cut off.
enum class MaskForm : std::uint8_t {
  Dense,
  CausalTopLeft,      ///< This is also every causal mask with as many queries as keys.
  CausalBottomRight,  ///< With fewer queries than keys.
  Window,             ///< With no more queries than keys.
  General,
};

/// One of LibTorch's fused kernels: FlashAttention, the memory-efficient one, or cuDNN's.
enum class Fused : std::uint8_t { None, Flash, Efficient, Cudnn };

/// All that the choice depends on.
struct AttentionFacts {
  Platform platform = Platform::Cpu;
  MaskForm form = MaskForm::Dense;
  double kept_share = 1;  ///< Of the blocks, as far as the host can guess.

  /// What `scaled_dot_product_attention` would run without a mask array.
  Fused plain = Fused::None;
  /// What it would run with one. None if it would be too large, or cannot hold the bias.
  Fused with_array = Fused::None;
  /// The kernel that may be called by its own op, which aligns at the bottom right.
  Fused direct = Fused::None;

  bool has_kernel = true;         ///< Whether Hearth has one for this device and head size.
  bool uses_matrix_units = true;  ///< Whether that would use them for this type.
  int64_t queries = 1024;
  int64_t keys = 1024;
  int64_t group = 1;  ///< Query heads for each key head.
  int64_t width = 64;
  double dropout_p = 0;
  bool bias = false;
  bool deterministic = false;
};

/// Which of LibTorch's ops is called: `scaled_dot_product_attention` (SDPA), without or with the
/// mask as an array, or the private op of one of its kernels.
enum class Peer : std::uint8_t { None, Sdpa, SdpaWithArray, Flash, Efficient };

struct AttentionRoute {
  Peer peer = Peer::None;
  bool preferred = false;  ///< Whether the call goes there when no path is forced.

  bool operator==(const AttentionRoute&) const = default;
};

HEARTH_API AttentionRoute route_attention(const AttentionFacts& facts);

/// For tests: routes CPU tensors as if they were on `platform`, or with no value stops that.
HEARTH_API void emulate_platform(std::optional<Platform> platform);

}  // namespace hearth::detail
