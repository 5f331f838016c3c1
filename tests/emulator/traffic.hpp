// How emulated kernels tell an observer about their memory accesses. recorder.hpp has the observer.
#pragma once

#include <cstdint>
#include <typeinfo>

namespace hearth::emulator {

enum class Access : uint8_t { Load, Store, LoadMatrices };

class TrafficObserver {
 public:
  virtual ~TrafficObserver() = default;

  /// `body` is the type of what `run_blocks` calls for each thread.
  virtual void on_launch(const std::type_info& body, int threads, int shared_bytes) = 0;
  virtual void on_access(Access kind, const void* address, int bytes) = 0;
  /// These threads have all come to one exchange or barrier, or to the end of their block.
  virtual void on_rendezvous(int first_thread, int threads) = 0;
  virtual void on_allocation(const void* address, int64_t bytes) = 0;
};

/// Null unless something is recording.
inline TrafficObserver* traffic_observer = nullptr;

/// One lane's part of a memory instruction, in shared or in global memory.
inline void note_access(Access kind, const void* address, int bytes) {
  if (traffic_observer != nullptr) [[unlikely]]
    traffic_observer->on_access(kind, address, bytes);
}

}  // namespace hearth::emulator
