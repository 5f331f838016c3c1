#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <hearth/detail/atomic_file.hpp>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "io/sync_names.hpp"

namespace hearth::detail {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSendEvery = size_t{32} << 20;

/// False only if another writer holds the file, or has just renamed it. Some file systems have no
/// locks.
bool claim(int descriptor, const fs::path& path) {
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  struct stat opened{};
  struct stat named{};
  return fstat(descriptor, &opened) == 0 && stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path) : name_(path.string()) {
  std::error_code error;
  const fs::file_status old = fs::status(path, error);
  TORCH_CHECK(path.has_filename() && (!fs::exists(old) || fs::is_regular_file(old)), name_,
              ": cannot write: this is not a regular file");
  target_ = fs::weakly_canonical(fs::absolute(path), error);  // A link stays a link.
  if (!error) fs::create_directories(target_.parent_path(), error);
  TORCH_CHECK(!error, name_, ": cannot write: ", error.message());
  partial_ = target_.string() + ".partial";
  descriptor_ = open(partial_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
  require(descriptor_ >= 0);
  auto close_on_error = c10::make_scope_exit([&] { close(descriptor_); });
  TORCH_CHECK(claim(descriptor_, partial_), name_, ": cannot write: another process is writing it");
  require(ftruncate(descriptor_, 0) == 0);
  if (fs::exists(old)) fs::permissions(partial_, old.permissions(), error);
  close_on_error.release();
}

AtomicFile::~AtomicFile() {
  if (!committed_) unlink(partial_.c_str());
  close(descriptor_);
}

void AtomicFile::write(std::string_view bytes) {
  unsent_ += bytes.size();
  while (!bytes.empty()) {
    const ssize_t count =
        ::write(descriptor_, bytes.data(), std::min<size_t>(bytes.size(), 1 << 30));
    require(count >= 0 || errno == EINTR);
    if (count > 0) bytes.remove_prefix(count);
  }
  if (unsent_ < kSendEvery) return;
  unsent_ = 0;
#ifdef __linux__
  // The disk then works while the caller prepares more. Only `fsync` reports failures.
  sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
}

void AtomicFile::rewind() { require(lseek(descriptor_, 0, SEEK_SET) == 0); }

void AtomicFile::commit() {
  require(fsync(descriptor_) == 0);
  require(rename(partial_.c_str(), target_.c_str()) == 0);
  committed_ = true;
  sync_names(target_.parent_path());
}

void AtomicFile::require(bool succeeded) const {
  const int cause = errno;
  TORCH_CHECK(succeeded, name_, ": cannot write: ", std::generic_category().message(cause));
}

}  // namespace hearth::detail
