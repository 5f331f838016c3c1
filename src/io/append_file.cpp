#include "io/append_file.hpp"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <unistd.h>

namespace hearth::detail {

void AppendFile::flush(bool sync) {
  const int descriptor = open(path_.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  require(descriptor >= 0);
  const auto close_file = c10::make_scope_exit([&] { close(descriptor); });
  while (!unwritten_.empty()) {
    const ssize_t count = write(descriptor, unwritten_.data(), unwritten_.size());
    require(count >= 0 || errno == EINTR);
    if (count > 0) unwritten_.erase(0, count);
  }
  if (sync) require(fsync(descriptor) == 0);
}

void AppendFile::require(bool succeeded) const {
  const int cause = errno;
  TORCH_CHECK(succeeded, path_.string(),
              ": cannot write: ", std::generic_category().message(cause));
}

}  // namespace hearth::detail
