// The file is never removed: a run that had opened it would then lock a file that no other sees.
#include <fcntl.h>
#include <hearth/device/log.hpp>
#include <hearth/train/folder_lock.hpp>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <mutex>
#include <set>

namespace hearth {
namespace {

/// A forked child closes its copies, or it would keep the folder locked after the run was killed.
class LockFiles {
 public:
  /// Never destroyed, since a lock may be a static object too.
  static LockFiles& instance() {
    static auto* const files = new LockFiles;
    return *files;
  }

  /// Returns `errno`, or 0.
  int open(int& descriptor, const std::filesystem::path& path, int flags) {
    const std::scoped_lock lock(mutex_);
    descriptors_.insert(&descriptor);
    descriptor = ::open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW, 0666);
    return descriptor < 0 ? errno : 0;
  }

  void close(int& descriptor) {
    const std::scoped_lock lock(mutex_);
    descriptors_.erase(&descriptor);
    if (descriptor < 0) return;
    flock(descriptor, LOCK_UN);  // A child that is just starting may still have its copy.
    ::close(descriptor);
  }

 private:
  LockFiles() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] {
                     for (int* descriptor : instance().descriptors_) {
                       if (*descriptor >= 0) ::close(std::exchange(*descriptor, -1));
                     }
                     instance().mutex_.unlock();
                   });
  }

  std::mutex mutex_;
  std::set<int*> descriptors_;
};

/// Leaves a note for the error of a run that is refused.
void write_holder(int descriptor) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string note = c10::str("process ", getpid(), " on ", host.data(), '\n');
  if (ftruncate(descriptor, 0) != 0 || write(descriptor, note.data(), note.size()) < 0)
    detail::log(LogLevel::Debug, "FolderLock: the lock holds, but cannot name this process");
}

std::string read_holder(const std::filesystem::path& file) {
  std::string note;
  std::getline(std::ifstream(file), note);
  return note.empty() ? "" : " (" + note + ")";
}

}  // namespace

FolderLock::FolderLock(const std::filesystem::path& folder) : FolderLock() {
  const std::string refusal = take(folder);
  TORCH_CHECK(refusal.empty(), folder.string(), ": ", refusal);
}

FolderLock::FolderLock(const std::filesystem::path& folder, Ranks& ranks) : FolderLock() {
  const std::string refusal = ranks.gather(ranks.rank() == 0 ? take(folder) : "").front();
  TORCH_CHECK(refusal.empty(), folder.string(), ": ", refusal);
}

FolderLock::~FolderLock() { LockFiles::instance().close(descriptor_); }

std::string FolderLock::take(const std::filesystem::path& folder) {
  std::error_code error;
  if (!folder.empty()) std::filesystem::create_directories(folder, error);
  if (error) return "cannot write: " + error.message();

  const std::filesystem::path file = folder / ".lock";
  LockFiles& files = LockFiles::instance();
  int cause = files.open(descriptor_, file, O_RDWR | O_CREAT);
  const bool read_only = cause == EACCES || cause == EROFS;
  if (cause != 0 && !read_only) return "cannot write: " + std::generic_category().message(cause);
  // Another user's file can still be locked, and a finished run can be read without a lock.
  if (!read_only || files.open(descriptor_, file, O_RDONLY) == 0)
    cause = flock(descriptor_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;

  if (cause == EWOULDBLOCK) {
    return "another run is using this folder" + read_holder(file) +
           "; wait for it to end, or choose another folder";
  }
  if (cause == 0) {
    write_holder(descriptor_);
  } else {
    detail::log(LogLevel::Warning,
                c10::str(folder.string(), ": cannot lock the folder, so a second run would not be ",
                         "refused: ", std::generic_category().message(cause)));
  }
  return {};
}

}  // namespace hearth
