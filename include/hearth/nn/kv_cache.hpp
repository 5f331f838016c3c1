#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <optional>
#include <utility>

namespace hearth::nn {

/// The keys and values that one attention layer has made so far, for its `forward_cached`.
///
/// The first call gives it its batch size, type and device. It keeps no gradients.
class KVCache {
 public:
  /// Makes a cache without a window, whose room grows as tokens are added.
  KVCache() = default;

  /// The first call makes room for `capacity` tokens, and the room doubles when it runs out. With
  /// a `window`, it drops the tokens that no query can see if each sees so many, itself included.
  explicit KVCache(int64_t capacity, std::optional<int64_t> window = std::nullopt)
      : capacity_(capacity), window_(window) {
    TORCH_CHECK(capacity >= 0, "KVCache: capacity is ", capacity, "; expected 0 or more");
    TORCH_CHECK(window.value_or(1) >= 1, "KVCache: window is ", *window, "; expected at least 1");
  }

  // A copy would write into the same memory.
  KVCache(const KVCache&) = delete;
  KVCache& operator=(const KVCache&) = delete;
  /// Takes over the other cache's tokens and memory.
  KVCache(KVCache&&) = default;
  /// Drops this cache's tokens, and takes over the other's.
  KVCache& operator=(KVCache&&) = default;

  /// Returns the number of tokens so far, dropped ones included. This is the position of the
  /// next one.
  [[nodiscard]] int64_t length() const { return length_; }
  /// Returns how many tokens the room holds before it has to grow or drop some.
  [[nodiscard]] int64_t capacity() const { return capacity_; }
  /// Returns how many tokens a query sees, itself included, or no value if it sees all before it.
  [[nodiscard]] std::optional<int64_t> window() const { return window_; }

  /// Forgets the tokens and keeps the room.
  void clear() { length_ = stored_ = 0; }

  /// Adds `keys` and `values`, each [B, key heads, L, head size]. Returns views of all that these
  /// L tokens can see, with themselves last.
  std::pair<at::Tensor, at::Tensor> append(const at::Tensor& keys, const at::Tensor& values) {
    check(keys, values);
    const at::NoGradGuard no_grad;
    const int64_t added = keys.size(2);
    const int64_t visible = window_ ? std::min(stored_, *window_ - 1) : stored_;
    if (!keys_.defined() || stored_ + added > capacity_) move_to_new_room(keys, visible, added);
    keys_.narrow(2, stored_, added).copy_(keys);
    values_.narrow(2, stored_, added).copy_(values);
    const int64_t first = stored_ - visible;
    stored_ += added;
    length_ += added;
    return {keys_.narrow(2, first, visible + added), values_.narrow(2, first, visible + added)};
  }

 private:
  void check(const at::Tensor& keys, const at::Tensor& values) const {
    TORCH_CHECK(keys.dim() == 4 && keys.sizes() == values.sizes(), "KVCache: keys have shape ",
                keys.sizes(), " and values ", values.sizes(),
                "; expected [batch, key heads, length, head size] for both");
    if (!keys_.defined()) return;
    TORCH_CHECK(keys.size(0) == keys_.size(0) && keys.size(1) == keys_.size(1) &&
                    keys.size(3) == keys_.size(3),
                "KVCache: keys have shape ", keys.sizes(), "; expected [", keys_.size(0), ", ",
                keys_.size(1), ", length, ", keys_.size(3), "], as in the first call");
    TORCH_CHECK(keys.dtype() == keys_.dtype() && keys.device() == keys_.device(),
                "KVCache: keys are ", keys.dtype(), " on ", keys.device(), "; expected ",
                keys_.dtype(), " on ", keys_.device(), ", as in the first call");
  }

  /// Keeps the last `kept` tokens. Room for twice as many makes such moves rare.
  void move_to_new_room(const at::Tensor& like, int64_t kept, int64_t added) {
    capacity_ = std::max({capacity_, 2 * kept, kept + added});
    const auto moved = [&](const at::Tensor& old) {
      at::Tensor room = like.new_empty({like.size(0), like.size(1), capacity_, like.size(3)});
      if (kept > 0) room.narrow(2, 0, kept).copy_(old.narrow(2, stored_ - kept, kept));
      return room;
    };
    at::Tensor keys = moved(keys_);
    values_ = moved(values_);
    keys_ = std::move(keys);
    stored_ = kept;
  }

  int64_t capacity_ = 0;
  std::optional<int64_t> window_;
  int64_t length_ = 0;
  int64_t stored_ = 0;
  at::Tensor keys_;  // [B, key heads, capacity, head size]
  at::Tensor values_;
};

}  // namespace hearth::nn
