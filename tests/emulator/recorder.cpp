#include "emulator/recorder.hpp"

#include <c10/util/Type.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <string_view>

#include "emulator/machine.hpp"

namespace hearth::emulator {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;
constexpr int kWidestAccess = 16;

/// Tells call sites apart, whichever functions between a kernel and its access were inlined.
uint64_t hash_of_calls() {
  constexpr int kDeepest = 32;
  std::array<void*, kDeepest> returns{};
  const size_t depth = backtrace(returns.data(), kDeepest);
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(returns.data()), depth * sizeof(void*)});
}

/// `body` is a lambda in `launch_blocks<Kernel>`. Any other type keeps its whole name.
std::string kernel_name(const std::type_info& body) {
  constexpr std::string_view kLauncher = "launch_blocks<";
  std::string name = c10::demangle(body.name());
  const size_t launcher = name.find(kLauncher);
  if (launcher == std::string::npos) return name;
  const size_t begin = launcher + kLauncher.size();
  return name.substr(begin, name.find(">(", begin) - begin);
}

int phase_of(int lane, int bytes, bool interleaved) {
  if (!interleaved) return lane / (kBanks * kBankBytes / std::max(bytes, kBankBytes));
  constexpr std::array kPhaseOfQuad{0, 1, 2, 3, 1, 0, 3, 2};
  return lane / 32 * 4 + kPhaseOfQuad.at(lane % 32 / 4);
}

/// The sectors of `all` that overlap a range, as two iterators.
auto overlapping(auto& all, const void* address, int64_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  return std::pair(all.lower_bound(begin / kSectorBytes),
                   all.lower_bound((begin + bytes + kSectorBytes - 1) / kSectorBytes));
}

}  // namespace

TrafficRecorder::TrafficRecorder(const MemoryRules& rules) : rules_(rules) {
  if (traffic_observer != nullptr) fail("emulator: traffic is being recorded already");
  traffic_observer = this;
}

TrafficRecorder::~TrafficRecorder() { traffic_observer = nullptr; }

RangeTraffic TrafficRecorder::in_range(Access kind, const void* address, int64_t bytes) const {
  RangeTraffic total;
  auto [sector, end] = overlapping(kind == Access::Store ? stored_ : loaded_, address, bytes);
  for (; sector != end; ++sector) {
    total.bytes += sector->second.bytes;
    total.sectors += sector->second.sectors;
    total.covered += std::popcount(sector->second.touched);
  }
  return total;
}

void TrafficRecorder::on_launch(const std::type_info& body, int threads, int shared_bytes) {
  running_ = &kernels_[kernel_name(body)];
  running_->threads = threads;
  running_->shared_bytes = std::max(running_->shared_bytes, shared_bytes);
  open_by_wave_.assign((threads + rules_.wave - 1) / rules_.wave, {});
}

void TrafficRecorder::on_access(Access kind, const void* address, int bytes) {
  const int lane = thread_index() % rules_.wave;
  auto& open = open_by_wave_[thread_index() / rules_.wave];
  const uint64_t calls = hash_of_calls();
  // A pack that is wider than any instruction takes several.
  for (int offset = 0; offset < bytes; offset += kWidestAccess) {
    Turns& turns = open[{calls, kind == Access::Store, is_shared(address, bytes),
                         std::min(bytes - offset, kWidestAccess)}];
    turns.taken_by_lane.resize(rules_.wave);
    const size_t turn = turns.taken_by_lane[lane]++;
    if (turn == turns.instructions.size()) turns.instructions.emplace_back();
    turns.instructions[turn].push_back({lane, reinterpret_cast<uintptr_t>(address) + offset});
  }
}

void TrafficRecorder::on_rendezvous(int first_thread, int threads) {
  const bool whole_waves = threads >= std::min(rules_.wave, running_->threads);
  if (!whole_waves) return;
  for (int thread = first_thread; thread < first_thread + threads; thread += rules_.wave) {
    auto& open = open_by_wave_[thread / rules_.wave];
    for (const auto& [site, turns] : open) {
      for (const Instruction& instruction : turns.instructions)
        site.is_shared ? count_banks(site, instruction) : count_sectors(site, instruction);
    }
    open.clear();
  }
}

void TrafficRecorder::on_allocation(const void* address, int64_t bytes) {
  for (auto* sectors : {&loaded_, &stored_}) {
    const auto [begin, end] = overlapping(*sectors, address, bytes);
    sectors->erase(begin, end);
  }
}

void TrafficRecorder::count_sectors(const Site& site, const Instruction& instruction) {
  std::map<uintptr_t, uint32_t> touched_by_sector;
  for (const LaneAccess& access : instruction) {
    for (uintptr_t byte = access.address; byte < access.address + site.bytes; ++byte)
      touched_by_sector[byte / kSectorBytes] |= 1U << byte % kSectorBytes;
  }
  SectorUse& of_kernel = site.is_store ? running_->stores : running_->loads;
  for (const auto& [index, touched] : touched_by_sector) {
    Sector& sector = (site.is_store ? stored_ : loaded_)[index];
    sector.touched |= touched;
    for (SectorUse* use : std::array<SectorUse*, 2>{&of_kernel, &sector}) {
      use->bytes += std::popcount(touched);
      ++use->sectors;
    }
  }
}

void TrafficRecorder::count_banks(const Site& site, const Instruction& instruction) {
  const bool interleaved =
      rules_.interleaved_wide_reads && !site.is_store && site.bytes == kWidestAccess;
  std::map<int, std::set<uintptr_t>> words_by_phase;
  for (const auto& [lane, address] : instruction) {
    auto& words = words_by_phase[phase_of(lane, site.bytes, interleaved)];
    for (int offset = 0; offset < site.bytes; offset += kBankBytes)
      words.insert((address + offset) / kBankBytes);
  }
  BankUse& use = site.is_store ? running_->shared_writes : running_->shared_reads;
  for (const auto& [phase, words] : words_by_phase) {
    std::array<int, kBanks> words_in_bank{};
    for (const uintptr_t word : words) ++words_in_bank.at(word % kBanks);
    ++use.phases;
    use.cycles += std::ranges::max(words_in_bank);
  }
}

}  // namespace hearth::emulator
