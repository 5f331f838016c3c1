#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

struct gzFile_s;
struct ZSTD_DCtx_s;

namespace hearth::data::detail {

/// A file's bytes, decompressed if it is gzip or zstd.
class ByteStream {
 public:
  explicit ByteStream(const std::filesystem::path& path);

  /// Fewer than `size` only at the end.
  size_t read(char* to, size_t size);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[noreturn]] void fail(const std::string& message) const;

 private:
  bool refill();

  std::string name_;
  std::shared_ptr<gzFile_s> file_;  // zlib passes on what is not gzip.
  std::vector<char> input_ = std::vector<char>(size_t{1} << 17);
  std::string_view unread_;
  std::shared_ptr<ZSTD_DCtx_s> zstd_;
  bool in_frame_ = false;
};

}  // namespace hearth::data::detail
