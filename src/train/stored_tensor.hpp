// Moves tensors to and from files in pieces, so that none is ever in memory twice.
#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/train/tensor_map.hpp>

#include <filesystem>
#include <functional>
#include <memory>

namespace hearth::detail {

using ByteSink = std::function<void(std::string_view bytes)>;

/// Passes on the row-major bytes of a dense tensor of any device and strides.
HEARTH_API void stream_bytes(const at::Tensor& tensor, const ByteSink& sink);

/// An open file, or bytes in memory.
struct ByteSource {
  static std::shared_ptr<const ByteSource> of_file(const std::filesystem::path& path);
  static std::shared_ptr<const ByteSource> of_bytes(std::string name, std::string bytes);

  std::string name;
  uint64_t size;
  /// Throws if the bytes end first.
  std::function<void(uint64_t offset, void* to, uint64_t count)> read;
};

/// A tensor whose values are still in a file, or one in memory that stands in for such.
class HEARTH_API StoredTensor {
 public:
  explicit StoredTensor(at::Tensor held);
  /// `label` begins each error message.
  StoredTensor(std::shared_ptr<const ByteSource> source, uint64_t offset, at::ScalarType dtype,
               std::vector<int64_t> sizes, std::string label);

  [[nodiscard]] at::IntArrayRef sizes() const { return sizes_; }
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }
  /// Only one in memory can be sparse.
  [[nodiscard]] bool is_dense() const { return !held_.defined() || held_.layout() == at::kStrided; }

  [[nodiscard]] at::Tensor read() const;
  void stream(const ByteSink& sink) const;
  /// Throws if the bytes are no values of the type.
  void check() const;
  /// Both are dense, and of one shape. `target` keeps its type, device and strides.
  void copy_to(const at::Tensor& target) const;

 private:
  at::Tensor held_;
  std::shared_ptr<const ByteSource> source_;
  uint64_t offset_ = 0;
  at::ScalarType dtype_;
  std::vector<int64_t> sizes_;
  std::string label_;
};

using StoredMap = std::map<std::string, StoredTensor>;

StoredMap as_stored(const TensorMap& tensors);
TensorMap read_all(const StoredMap& stored);

/// The entries whose names begin with `prefix`, without it.
template <class Map>
Map under(const std::string& prefix, const Map& all) {
  Map found;
  for (auto at = all.lower_bound(prefix); at != all.end() && at->first.starts_with(prefix); ++at)
    found.emplace(at->first.substr(prefix.size()), at->second);
  return found;
}

/// The reverse: adds `entries` to `all`, with `prefix` before each name.
template <class Map>
void put_under(const std::string& prefix, const Map& entries, Map& all) {
  for (const auto& [name, entry] : entries) all.insert_or_assign(prefix + name, entry);
}

/// Throws, with the name, if there is no such entry.
at::Tensor read_named(const StoredMap& stored, const std::string& name);

}  // namespace hearth::detail
