#include "data/byte_stream.hpp"

#include <c10/util/Exception.h>
#include <zstd.h>

#include <cstring>

namespace hearth::data::detail {

ByteStream::ByteStream(const std::filesystem::path& path)
    : name_(path.string()), file_(path, std::ios::binary) {
  if (!file_) fail(std::string("cannot open this file: ") + std::strerror(errno));
  refill();
  if (!is_compressed(unread_)) return;
  if (unread_.size() >= 11 && unread_.substr(8, 3) == "DBZ") {
    fail("this is DBZ, which DBN replaced; convert it with Databento's dbn tool");
  }
  zstd_.reset(ZSTD_createDCtx(), ZSTD_freeDCtx);  // It refuses a window beyond 128 MiB.
}

bool ByteStream::is_compressed(std::string_view start) {
  const bool skippable_frame =
      start.size() >= 4 && (start[0] & 0xf0) == 0x50 && start.substr(1, 3) == "\x2a\x4d\x18";
  return skippable_frame || start.starts_with("\x28\xb5\x2f\xfd");
}

bool ByteStream::refill() {
  file_.read(input_.data(), std::ssize(input_));
  if (file_.bad()) fail(std::string("cannot read this file: ") + std::strerror(errno));
  unread_ = {input_.data(), static_cast<size_t>(file_.gcount())};
  return !unread_.empty();
}

size_t ByteStream::read(char* to, size_t size) {
  size_t done = 0;
  while (done < size) {
    const bool ended = unread_.empty() && !refill();
    if (ended && !in_frame_) break;
    if (!zstd_) {
      const size_t count = unread_.copy(to + done, size - done);
      unread_.remove_prefix(count);
      done += count;
      continue;
    }
    ZSTD_inBuffer in{unread_.data(), unread_.size(), 0};
    ZSTD_outBuffer out{to, size, done};
    const size_t status = ZSTD_decompressStream(zstd_.get(), &out, &in);
    if (ZSTD_isError(status) != 0)
      fail(std::string("the zstd data is damaged: ") + ZSTD_getErrorName(status));
    in_frame_ = status != 0;
    if (ended && in_frame_ && out.pos == done) fail("the file is cut short within its zstd data");
    unread_.remove_prefix(in.pos);
    done = out.pos;
  }
  return done;
}

void ByteStream::fail(const std::string& message) const {
  TORCH_CHECK(false, name_, ": ", message);
}

}  // namespace hearth::data::detail
