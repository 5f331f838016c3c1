#include "io/append_file.hpp"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <unistd.h>

#include <utility>

namespace hearth::detail {

AppendFile::AppendFile(std::filesystem::path path) : path_(std::move(path)) { flush(); }

AppendFile::~AppendFile() { close(); }

void AppendFile::flush() {
  if (descriptor_ < 0)
    descriptor_ = open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  require(descriptor_ >= 0);
  while (!unwritten_.empty()) {
    const ssize_t count = write(descriptor_, unwritten_.data(), unwritten_.size());
    require(count >= 0 || errno == EINTR);
    if (count > 0) unwritten_.erase(0, count);
  }
}

void AppendFile::sync() {
  flush();
  require(fsync(descriptor_) == 0);
}

void AppendFile::close() {
  if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
}

void AppendFile::require(bool succeeded) const {
  const int cause = errno;
  TORCH_CHECK(succeeded, path_.string(),
              ": cannot write: ", std::generic_category().message(cause));
}

}  // namespace hearth::detail
