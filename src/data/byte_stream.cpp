#include "data/byte_stream.hpp"

#include <c10/util/Exception.h>
#include <zlib.h>
#include <zstd.h>

#include <cerrno>

namespace hearth::data::detail {
namespace {

bool is_zstd(std::string_view start) {
  uint32_t magic = 0;
  start.copy(reinterpret_cast<char*>(&magic), sizeof(magic));
  return magic == ZSTD_MAGICNUMBER ||
         (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
}

}  // namespace

ByteStream::ByteStream(const std::filesystem::path& path) : name_(path.string()) {
  std::error_code error;
  if (is_directory(path, error)) fail("this is a folder; expected a file");
  gzFile file = gzopen(path.c_str(), "rbe");
  if (file == nullptr) fail("cannot open this file: " + std::generic_category().message(errno));
  file_.reset(file, gzclose);
  refill();
  if (!is_zstd(unread_)) return;
  if (unread_.size() >= 11 && unread_.substr(8, 3) == "DBZ") {
    fail("this is DBZ, which DBN replaced; convert it with Databento's dbn tool");
  }
  zstd_.reset(ZSTD_createDCtx(), ZSTD_freeDCtx);  // It refuses a window beyond 128 MiB.
}

bool ByteStream::refill() {
  const size_t count = gzfread(input_.data(), 1, input_.size(), file_.get());
  int status = Z_OK;
  const std::string_view cause = gzerror(file_.get(), &status);  // "FILE: CAUSE"
  if (status == Z_BUF_ERROR) fail("the file is cut short within its gzip data");
  if (status != Z_OK) {
    fail(c10::str(status == Z_DATA_ERROR ? "the gzip data is damaged:" : "cannot read this file:",
                  cause.substr(cause.rfind(':') + 1)));
  }
  unread_ = {input_.data(), count};
  return count > 0;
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
