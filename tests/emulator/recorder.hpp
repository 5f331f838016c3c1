// Counts the memory traffic of emulated kernels, a wave's instruction at a time.
//
// Lanes run one after another here, so instructions have to be put together again. The accesses of
// a wave belong to one instruction when they come from the same chain of calls, and each is its
// lane's n-th from there since the whole wave last met. A lane may therefore skip an access, or
// leave a loop early. One that skips a turn of a loop in which the wave never meets, and takes a
// later turn, is counted a turn too soon.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "emulator/traffic.hpp"

namespace hearth::emulator {

/// Every card has 32 banks of 4 bytes, and serves an instruction in phases of up to 128 bytes.
struct MemoryRules {
  int wave = 32;
  /// On CDNA and RDNA 3 a phase of a 16-byte read has lanes 0-3 and 20-23, or 4-7 and 16-19, and so
  /// on. Every other phase has neighbouring lanes.
  bool interleaved_wide_reads = false;
};

inline constexpr int kSectorBytes = 32;

/// In global memory.
struct SectorUse {
  int64_t bytes = 0;    ///< What the lanes of one instruction share counts once.
  int64_t sectors = 0;  ///< A sector counts for each instruction that touches it.
};

/// In shared memory. Without a conflict, a phase takes one cycle.
struct BankUse {
  int64_t phases = 0;
  int64_t cycles = 0;
};

struct KernelTraffic {
  int threads = 0;
  int shared_bytes = 0;
  SectorUse loads;
  SectorUse stores;
  BankUse shared_reads;
  BankUse shared_writes;
};

/// The loads or the stores that all kernels made in one range of global memory.
struct RangeTraffic : SectorUse {
  int64_t covered = 0;  ///< The bytes that were touched at least once.
};

/// Records the launches in a scope. They must come from one thread.
class TrafficRecorder final : private TrafficObserver {
 public:
  explicit TrafficRecorder(const MemoryRules& rules);
  ~TrafficRecorder() override;
  TrafficRecorder(const TrafficRecorder&) = delete;
  TrafficRecorder& operator=(const TrafficRecorder&) = delete;

  /// By the name of the kernel's type.
  [[nodiscard]] const std::map<std::string, KernelTraffic>& kernels() const { return kernels_; }

  /// Since the range was allocated. It must start at a sector, and share none with another.
  [[nodiscard]] RangeTraffic in_range(Access kind, const void* address, int64_t bytes) const;

 private:
  struct Site {
    uint64_t calls;  ///< A hash of the return addresses.
    bool is_store;
    bool is_shared;
    int bytes;

    auto operator<=>(const Site&) const = default;
  };

  struct LaneAccess {
    int lane;
    uintptr_t address;
  };
  using Instruction = std::vector<LaneAccess>;

  /// The instructions that one site has begun in one wave.
  struct Turns {
    std::vector<size_t> taken_by_lane;
    std::vector<Instruction> instructions;
  };

  struct Sector : SectorUse {
    uint32_t touched = 0;  ///< A bit for each byte.
  };

  void on_launch(const std::type_info& body, int threads, int shared_bytes) override;
  void on_access(Access kind, const void* address, int bytes) override;
  void on_rendezvous(int first_thread, int threads) override;
  void on_allocation(const void* address, int64_t bytes) override;

  void count_sectors(const Site& site, const Instruction& instruction);
  void count_banks(const Site& site, const Instruction& instruction);

  MemoryRules rules_;
  std::map<std::string, KernelTraffic> kernels_;
  KernelTraffic* running_ = nullptr;
  std::vector<std::map<Site, Turns>> open_by_wave_;
  std::map<uintptr_t, Sector> loaded_;
  std::map<uintptr_t, Sector> stored_;
};

}  // namespace hearth::emulator
