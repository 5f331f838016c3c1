#include "train/checkpoint_file.hpp"

#include <hearth/detail/atomic_file.hpp>
#include <hearth/device/log.hpp>

#include <charconv>
#include <future>

#include "io/crc32.hpp"
#include "train/safetensors_file.hpp"
#include "train/sparse_storage.hpp"

namespace hearth::detail {
namespace {

constexpr const char* kVersionKey = "hearth.checkpoint";
constexpr std::array kVersions{"1", "2"};
constexpr const char* kChecksumKey = "hearth.crc32";
/// From this size on, a second thread sums a piece while it is written.
constexpr size_t kWorthAThread = size_t{1} << 20;

/// The kind of number is spelled here, since LibTorch's names for types are not ours to keep.
std::string checksum_label(const std::string& name, at::ScalarType dtype, at::IntArrayRef sizes) {
  std::string label = name + (c10::isFloatingType(dtype) ? " f" : " i");
  for (const int64_t size : sizes) label += ' ' + std::to_string(size);
  return label + '\n';
}

/// Returns the CRC-32 of the tensor's bytes.
uint32_t write_summed(AtomicFile& out, const at::Tensor& tensor) {
  uint32_t crc = 0;
  stream_bytes(tensor, [&](std::string_view bytes) {
    const auto policy = bytes.size() < kWorthAThread ? std::launch::deferred
                                                     : std::launch::async | std::launch::deferred;
    auto sum = std::async(policy, [bytes, crc] { return crc32(bytes, crc); });
    out.write(bytes);
    crc = sum.get();
  });
  return crc;
}

/// The checkpoints that a path held before, by their numbers.
class EarlierFiles {
 public:
  explicit EarlierFiles(const std::filesystem::path& path)
      : path_(std::filesystem::absolute(path)), stem_(path.stem().string() + ".old-") {
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(path_.parent_path(), error)) {
      const std::string name = entry.path().filename().string();
      if (!name.starts_with(stem_)) continue;
      uint32_t number = 0;
      std::from_chars(name.data() + stem_.size(), name.data() + name.size(), number);
      if (entry.path() == path_of(number)) files_[number] = entry.path();
    }
  }

  /// Gives the present checkpoint a second name, so that the path never lacks one.
  void add_present() {
    std::error_code error;
    const std::filesystem::path present = std::filesystem::canonical(path_, error);
    if (error) return;
    const auto newest = files_.rbegin();
    // A save that was cut short may have come this far.
    if (!files_.empty() && std::filesystem::equivalent(present, newest->second, error)) return;
    const uint32_t number = files_.empty() ? 1 : newest->first + 1;
    const std::filesystem::path name = path_of(number);
    std::filesystem::create_hard_link(present, name, error);
    if (error) std::filesystem::copy_file(present, name, error);  // Not every file system links.
    TORCH_CHECK(!error, name.string(), ": cannot write: ", error.message());
    files_[number] = name;
  }

  void keep_newest(int64_t count) {
    for (; std::ssize(files_) > count; files_.erase(files_.begin())) {
      std::error_code error;
      const std::filesystem::path& oldest = files_.begin()->second;
      std::filesystem::remove(oldest, error);
      if (error) log(LogLevel::Warning, oldest.string() + ": cannot remove: " + error.message());
    }
  }

 private:
  [[nodiscard]] std::filesystem::path path_of(uint32_t number) const {
    return path_.parent_path() / (stem_ + std::to_string(number) + path_.extension().string());
  }

  std::filesystem::path path_;
  std::string stem_;
  std::map<uint32_t, std::filesystem::path> files_;
};

}  // namespace

void write_checkpoint(const std::filesystem::path& path, const TensorMap& tensors, int64_t keep) {
  const std::string file = path.string();
  const TensorMap dense = split_sparse(tensors);
  const FileOrder order = in_file_order(dense, file);
  const auto header = [&](uint32_t checksum, size_t at_least) {
    const Metadata metadata{{kVersionKey, kVersions.back()},
                            {kChecksumKey, std::to_string(checksum)}};
    return header_of(order, metadata, file, at_least);
  };
  // The checksum is known last, so the header first gets room for the longest one.
  const std::string room = header(UINT32_MAX, 0);
  AtomicFile out(path);
  out.write(room);
  std::map<std::string, uint32_t> sums;
  for (const auto& [name, tensor] : order) sums[name] = write_summed(out, tensor);
  uint32_t crc = 0;
  for (const auto& [name, tensor] : dense) {
    crc = crc32(checksum_label(name, tensor.scalar_type(), tensor.sizes()), crc);
    crc = crc32_joined(crc, sums[name], static_cast<int64_t>(tensor.nbytes()));
  }
  out.rewind();
  out.write(header(crc, room.size()));
  if (keep == 1) return out.commit();
  EarlierFiles earlier(path);
  earlier.add_present();
  out.commit();
  earlier.keep_newest(keep - 1);
}

CheckpointFile read_checkpoint(const std::filesystem::path& path) {
  const std::string file = path.string();
  StoredFile content = open_safetensors(ByteSource::of_file(path));
  TORCH_CHECK(content.metadata.contains(kVersionKey), file,
              ": not a Hearth checkpoint; load_weights reads plain weights");
  const std::string& version = content.metadata[kVersionKey];
  TORCH_CHECK(std::ranges::count(kVersions, version) > 0, file,
              ": the checkpoint has format version ", version.substr(0, 20),
              ", and this Hearth reads up to version ", kVersions.back());
  uint32_t crc = 0;
  for (const auto& [name, tensor] : content.tensors) {
    crc = crc32(checksum_label(name, tensor.dtype(), tensor.sizes()), crc);
    tensor.stream([&](std::string_view bytes) { crc = crc32(bytes, crc); });
  }
  TORCH_CHECK(content.metadata[kChecksumKey] == std::to_string(crc), file,
              ": the checkpoint is damaged: its checksum does not match");
  return {join_sparse(std::move(content.tensors), file), crc};
}

}  // namespace hearth::detail
