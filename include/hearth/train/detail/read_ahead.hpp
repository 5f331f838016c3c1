#pragma once

#include <c10/util/Exception.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>

namespace hearth::detail {

/// Calls `source` on a thread of its own, until it is empty or throws, and up to `depth` ahead.
template <class T>
class ReadingThread {
 public:
  ReadingThread(std::function<std::optional<T>()> source, size_t depth)
      : thread_([this, source = std::move(source), depth] { fill(source, depth); }) {}

  /// Waits for the call of `source` that is under way.
  ~ReadingThread() {
    update([&] { stopped_ = true; });
    thread_.join();
  }
  ReadingThread(const ReadingThread&) = delete;
  ReadingThread& operator=(const ReadingThread&) = delete;

  /// The next item. After the last one it throws what `source` threw, once, and then is empty.
  std::optional<T> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return ended_ || !items_.empty(); });
    if (items_.empty() && failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    if (items_.empty()) return std::nullopt;
    std::optional<T> item = std::move(items_.front());
    items_.pop_front();
    changed_.notify_all();
    return item;
  }

  [[nodiscard]] bool ready() {
    const std::scoped_lock lock(mutex_);
    return !items_.empty();
  }

 private:
  void fill(const std::function<std::optional<T>()>& source, size_t depth) {
    std::exception_ptr failure;
    try {
      while (wait_for_room(depth)) {
        std::optional<T> item = source();
        if (!item) break;
        update([&] { items_.push_back(std::move(*item)); });
      }
    } catch (...) {
      failure = std::current_exception();
    }
    update([&] {
      failure_ = failure;
      ended_ = true;
    });
  }

  bool wait_for_room(size_t depth) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopped_ || items_.size() < depth; });
    return !stopped_;
  }

  template <class F>
  void update(const F& change) {
    const std::scoped_lock lock(mutex_);
    change();
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<T> items_;
  std::exception_ptr failure_;
  bool ended_ = false;
  bool stopped_ = false;
  std::thread thread_;  // Last, since it uses the rest at once.
};

/// A `ReadingThread` that a forked child never touches, since the thread is not there to answer.
template <class T>
class ReadAhead {
 public:
  ReadAhead(std::function<std::optional<T>()> source, size_t depth)
      : thread_(std::make_unique<ReadingThread<T>>(std::move(source), depth)) {}

  ~ReadAhead() {
    if (getpid() != process_) std::ignore = thread_.release();
  }
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;

  std::optional<T> take() { return thread().take(); }
  [[nodiscard]] bool ready() { return thread().ready(); }

 private:
  ReadingThread<T>& thread() {
    TORCH_CHECK(getpid() == process_,
                "Prefetcher: its thread stayed in the parent process; make a new one after fork");
    return *thread_;
  }

  pid_t process_ = getpid();
  std::unique_ptr<ReadingThread<T>> thread_;
};

}  // namespace hearth::detail
