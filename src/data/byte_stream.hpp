#pragma once

#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

struct ZSTD_DCtx_s;

namespace hearth::data::detail {

/// A file's bytes, decompressed if it is zstd.
class ByteStream {
 public:
  explicit ByteStream(const std::filesystem::path& path);

  /// Fewer than `size` only at the end.
  size_t read(char* to, size_t size);

  [[noreturn]] void fail(const std::string& message) const;

  /// Whether a file with this beginning is zstd.
  static bool is_compressed(std::string_view start);

 private:
  bool refill();

  std::string name_;
  std::ifstream file_;
  std::vector<char> input_ = std::vector<char>(size_t{1} << 17);
  std::string_view unread_;
  std::shared_ptr<ZSTD_DCtx_s> zstd_;
  bool in_frame_ = false;
};

}  // namespace hearth::data::detail
