// Asynchronous copies to shared memory, as one emulated thread sees them.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "emulator/machine.hpp"

namespace hearth::emulator {

/// A copy's destination is NaN from its start until a wait that follows its commit. So a read that
/// comes too early goes wrong, and so does one of the old data that comes too late.
class PendingCopies {
 public:
  static constexpr size_t kBytes = 16;

  PendingCopies() { of_threads().at(thread_index()) = this; }

  static PendingCopies& of_this_thread() { return *of_threads().at(thread_index()); }

  /// A null `from` gives zeros.
  void begin(void* to, const void* from) {
    const auto aligned = [](const void* p) { return reinterpret_cast<uintptr_t>(p) % kBytes == 0; };
    if (!is_shared(to, kBytes) || !aligned(to) || !aligned(from))
      fail("an asynchronous copy needs aligned addresses, and a destination in shared memory");
    Copy& copy = copies_.emplace_back(Copy{to, {}});
    if (from != nullptr) std::memcpy(copy.data.data(), from, kBytes);
    std::memset(to, kPoison, kBytes);
  }

  void commit() { committed_ = std::ssize(copies_); }

  void wait() {
    std::for_each_n(copies_.begin(), committed_,
                    [](const Copy& copy) { std::memcpy(copy.to, copy.data.data(), kBytes); });
    copies_.erase(copies_.begin(), copies_.begin() + committed_);
    committed_ = 0;
  }

  /// On a card, the copy could land in the shared memory of the next block.
  void expect_none() const {
    if (!copies_.empty()) fail("a thread ended with a copy that it never waited for");
  }

 private:
  static constexpr int kPoison = 0xff;
  static constexpr size_t kMaxThreads = 1024;

  struct Copy {
    void* to;
    std::array<std::byte, kBytes> data;
  };

  static std::array<PendingCopies*, kMaxThreads>& of_threads() {
    thread_local std::array<PendingCopies*, kMaxThreads> all{};
    return all;
  }

  std::vector<Copy> copies_;
  std::ptrdiff_t committed_ = 0;
};

}  // namespace hearth::emulator
