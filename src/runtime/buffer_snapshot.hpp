// Copies of a module's buffers, from which a step that is skipped or throws is undone.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>
#include <vector>

namespace torch::nn {
class Module;
}

namespace hearth::detail {

/// Small ones are always copied, since LibTorch does not count every write, such as BatchNorm's.
/// Large ones are watched through their versions.
struct Buffers {
  Buffers() = default;
  explicit Buffers(const std::vector<const torch::nn::Module*>& modules);

  std::vector<at::Tensor> small;
  std::vector<at::Tensor> large;
};

/// What changes when a tensor is written in place or given other data.
struct Stamp {
  explicit Stamp(const at::Tensor& tensor);
  bool operator==(const Stamp&) const = default;

  int64_t version;
  const void* data;
};

/// Keeps one copy of each large buffer for as long as it stays constant. Above 64 MiB even that is
/// too much, so such a buffer is copied to the host for its first call, and then only if it
/// changes.
class LargeCopies {
 public:
  /// Undefined if there is none.
  at::Tensor copy_of(const at::Tensor& buffer);
  /// Notes which buffers have changed since `copy_of`.
  void end_call();

 private:
  struct Entry {
    at::Tensor buffer;
    Stamp stamp;
    at::Tensor copy = {};
    bool changes = false;
    bool asked_for = true;
  };

  std::unordered_map<const void*, Entry> entries_;
};

class BufferSnapshot {
 public:
  /// Without `copies` it leaves out the large buffers.
  BufferSnapshot(const Buffers& buffers, LargeCopies* copies);

  void restore() const { put_back({}); }

  /// `flag` is one number, 1 or 0. This waits for its device only if a buffer has changed its
  /// shape.
  void restore_if(const at::Tensor& flag) const { put_back(flag.ne(0).reshape({})); }

 private:
  struct Saved {
    at::Tensor buffer;
    Stamp stamp;
    at::Tensor copy;
  };

  /// The small buffers of one device and type, whose copies are views of `flat`.
  struct Batch {
    std::vector<Saved> members;
    at::Tensor flat;
  };

  /// An undefined `wanted` is true.
  void put_back(const at::Tensor& wanted) const;
  static void put_back(const Saved& saved, const at::Tensor& wanted);
  static void put_back(const Batch& batch, const at::Tensor& wanted);

  std::vector<Batch> batches_;
  std::vector<Saved> large_;
};

}  // namespace hearth::detail
