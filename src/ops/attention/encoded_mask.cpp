#include "ops/attention/encoded_mask.hpp"

#include <torch/library.h>

#include <list>
#include <mutex>

namespace hearth::detail {
namespace {

/// python/hearth/_mask.py has the same codes.
enum class MaskCode : int64_t {  // NOLINT(performance-enum-size): any number may be given.
  Window,                        ///< left, right, and whether it is aligned at the top left
  Dilated,                       ///< step
  Strided,                       ///< stride, width
  GlobalTokens,                  ///< how many, and their positions
  Documents,
  KeyPadding,
  Blocks,  ///< size
  And,
  Or,
  Neighborhood,  ///< the grid's width, height, width, and whether it shifts at the border
};

class MaskDecoder {
 public:
  MaskDecoder(at::IntArrayRef steps, at::TensorList tensors) : steps_(steps), tensors_(tensors) {}

  AttentionMask decode() {
    while (!steps_.empty()) masks_.push_back(next_rule());
    AttentionMask whole = pop();
    TORCH_CHECK(masks_.empty() && tensors_.empty(), kMalformed);
    return whole;
  }

 private:
  static constexpr const char* kMalformed = "AttentionMask: its encoded form is not valid";

  template <class T>
  static c10::ArrayRef<T> take(c10::ArrayRef<T>& rest, int64_t count) {
    TORCH_CHECK(count >= 0 && count <= std::ssize(rest), kMalformed);
    return std::exchange(rest, rest.slice(count)).slice(0, count);
  }
  int64_t number() { return take(steps_, 1).front(); }
  at::Tensor tensor() { return take(tensors_, 1).front(); }

  AttentionMask pop() {
    TORCH_CHECK(!masks_.empty(), kMalformed);
    AttentionMask last = std::move(masks_.back());
    masks_.pop_back();
    return last;
  }

  AttentionMask next_rule() {
    const auto code = static_cast<MaskCode>(number());
    switch (code) {
      case MaskCode::Window: {
        const at::IntArrayRef given = take(steps_, 3);
        return AttentionMask::window(given[0], given[1],
                                     given[2] != 0 ? Alignment::TopLeft : Alignment::BottomRight);
      }
      case MaskCode::Dilated: return AttentionMask::dilated(number());
      case MaskCode::Strided: {
        const at::IntArrayRef given = take(steps_, 2);
        return AttentionMask::strided(given[0], given[1]);
      }
      case MaskCode::Neighborhood: {
        const at::IntArrayRef given = take(steps_, 4);
        return AttentionMask::neighborhood_2d(given[0], given[1], given[2],
                                              given[3] != 0 ? GridBorder::Shift : GridBorder::Clip);
      }
      case MaskCode::GlobalTokens:
        return AttentionMask::global_tokens(take(steps_, number()).vec());
      case MaskCode::Documents: return AttentionMask::documents(tensor());
      case MaskCode::KeyPadding: return AttentionMask::key_padding(tensor());
      case MaskCode::Blocks: return AttentionMask::blocks(tensor(), number());
      case MaskCode::And:
      case MaskCode::Or: {
        const AttentionMask second = pop();
        return code == MaskCode::And ? pop() & second : pop() | second;
      }
    }
    TORCH_CHECK(false, kMalformed);
  }

  at::IntArrayRef steps_;
  at::TensorList tensors_;
  std::vector<AttentionMask> masks_;
};

/// The latest masks whose tensors never change. They stay decoded, so that they keep their plans.
class ConstantMasks {
 public:
  /// Never destroyed: at exit, a GPU's runtime may be gone before the plans.
  static ConstantMasks& get() {
    static auto* const masks = new ConstantMasks;
    return *masks;
  }

  void add(at::IntArrayRef steps, at::TensorList tensors) {
    constexpr size_t kMostMasks = 64;
    Entry entry{MaskDecoder(steps, tensors).decode(), steps.vec(), {}};
    if (tensors.empty()) return;  // AttentionMask itself shares the plans of these.
    for (const at::Tensor& tensor : tensors) entry.tensors.emplace_back(tensor.getIntrusivePtr());
    const std::scoped_lock lock(mutex_);
    drop_unused();
    entries_.push_front(std::move(entry));
    if (entries_.size() > kMostMasks) entries_.pop_back();
  }

  std::optional<AttentionMask> find(at::IntArrayRef steps, at::TensorList tensors) {
    const std::scoped_lock lock(mutex_);
    drop_unused();
    const auto known = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return steps.equals(entry.steps) &&
             std::ranges::equal(entry.tensors, tensors, {}, &WeakTensor::_unsafe_get_target,
                                &at::Tensor::unsafeGetTensorImpl);
    });
    if (known == entries_.end()) return std::nullopt;
    entries_.splice(entries_.begin(), entries_, known);
    return known->mask;
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Entry {
    AttentionMask mask;
    std::vector<int64_t> steps;
    std::vector<WeakTensor> tensors;
  };

  void drop_unused() {
    entries_.remove_if([](const Entry& entry) {
      return std::ranges::any_of(entry.tensors, &WeakTensor::expired);
    });
  }

  std::mutex mutex_;
  std::list<Entry> entries_;  ///< The last one used comes first.
};

}  // namespace

AttentionMask decode_mask(at::IntArrayRef steps, at::TensorList tensors) {
  const std::optional<AttentionMask> known = ConstantMasks::get().find(steps, tensors);
  return known ? *known : MaskDecoder(steps, tensors).decode();
}

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  using at::IntArrayRef;
  using at::TensorList;
  // It checks the mask. The caller promises that the tensors never change.
  m.def("_mask_declare(int[] steps, Tensor[] tensors) -> ()",
        [](IntArrayRef steps, TensorList tensors) { ConstantMasks::get().add(steps, tensors); });
  m.def("_mask_array(int[] steps, Tensor[] tensors, int q_len, int k_len) -> Tensor",
        [](IntArrayRef steps, TensorList tensors, int64_t q_len, int64_t k_len) {
          return decode_mask(steps, tensors).to_dense(q_len, k_len);
        });
  m.def("_mask_density(int[] steps, Tensor[] tensors, int q_len, int k_len) -> float",
        [](IntArrayRef steps, TensorList tensors, int64_t q_len, int64_t k_len) {
          return decode_mask(steps, tensors).density(q_len, k_len);
        });
  m.def("_mask_picture(int[] steps, Tensor[] tensors, int q_len, int k_len, int size) -> str",
        [](IntArrayRef steps, TensorList tensors, int64_t q_len, int64_t k_len, int64_t size) {
          return decode_mask(steps, tensors).picture(q_len, k_len, size);
        });
}

}  // namespace hearth::detail
