#include <c10/util/StringUtil.h>
#include <hearth/device/settings.hpp>

#include <algorithm>

#include "device/installed_gpus.hpp"
#include "device/request.hpp"
#include "device/text.hpp"

namespace hearth {
namespace {

using c10::str;
using detail::Asked;

class Decision {
 public:
  Decision(const HardwareInfo& hardware, const HardwareConfig& config)
      : hardware_(hardware), request_(config, hardware.environment) {}

  Settings make() {
    decide_device();
    decide_precision();
    decide_memory();
    decide_threads();
    decide_switches();
    decide_mps_fallback();
    return settings_;
  }

 private:
  [[nodiscard]] Backend backend() const { return card_ != nullptr ? card_->backend : Backend::Cpu; }

  [[nodiscard]] NativePrecisions native() const {
    return card_ != nullptr ? native_precisions(*card_) : native_precisions(hardware_.cpu);
  }

  [[nodiscard]] std::string processor() const {
    return card_ != nullptr ? card_->architecture : "this CPU";
  }

  [[nodiscard]] std::string variable(const std::string& name) const {
    const auto found = hardware_.environment.find(name);
    return found != hardware_.environment.end() ? found->second : "";
  }

  [[nodiscard]] std::string why_no_accelerator() const {
    if (!hardware_.topology_gpus.empty()) return "a topology file's GPUs are listed, not probed";
    const Backend build = hardware_.libtorch.backend;
    if (build == Backend::Cpu) return "this LibTorch is built for the CPU alone";
    const std::string filters = detail::visibility_filters(hardware_);
    if (filters.empty())
      return str("LibTorch is built for ", to_string(build), " but finds no device");
    return "no GPU is visible, and any present are hidden by " + filters;
  }

  /// A discrete card before an integrated one, then the most whole GiB, then the lowest index. The
  /// ranks of a host take the cards of the best kind in turn.
  [[nodiscard]] const AcceleratorInfo* best_card() const {
    const auto& cards = hardware_.accelerators;
    if (hardware_.ranks.count > 1 && !cards.empty()) {
      const bool all_integrated = std::ranges::all_of(cards, &AcceleratorInfo::integrated);
      std::vector<const AcceleratorInfo*> peers;
      for (const AcceleratorInfo& card : cards) {
        if (card.integrated == all_integrated) peers.push_back(&card);
      }
      return peers[hardware_.ranks.index % peers.size()];
    }
    const auto best = std::ranges::max_element(cards, {}, [](const AcceleratorInfo& card) {
      return std::tuple(!card.integrated, (card.memory_bytes + (1U << 29)) >> 30, -card.index);
    });
    return best != cards.end() ? &*best : nullptr;
  }

  [[nodiscard]] const AcceleratorInfo* requested_card(const std::string& name) const {
    const size_t colon = name.find(':');
    const std::string type = name.substr(0, colon);
    const auto index =
        colon == std::string::npos ? -1 : detail::to_number<int>(name.substr(colon + 1));
    const bool rocm = type == "rocm" || type == "hip";
    const std::string what = str("device \"", name, "\" (", request_.device.origin, ")");
    TORCH_CHECK((rocm || type == "cpu" || type == "cuda" || type == "mps") &&
                    (colon == std::string::npos || index.value_or(-1) >= 0),
                what, " is unknown; expected auto, cpu, cuda, cuda:N, rocm, rocm:N or mps");
    if (type == "cpu") return nullptr;
    TORCH_CHECK(!hardware_.accelerators.empty(), what, " is not available: ", why_no_accelerator());
    std::vector<std::string> present;
    for (const AcceleratorInfo& card : hardware_.accelerators) {
      const bool same_type =
          rocm ? card.backend == Backend::Rocm : (card.backend == Backend::Mps) == (type == "mps");
      if (same_type && (index == -1 ? &card == best_card() : index == card.index)) return &card;
      present.push_back(str(card.device(), " (", card.name, ")"));
    }
    TORCH_CHECK(false, what, " is not available; this machine has ", c10::Join(", ", present));
  }

  void decide_device() {
    std::string reason = request_.device.origin;
    if (const auto& name = request_.device.value) {
      card_ = requested_card(*name);
    } else if (card_ = best_card(); card_ == nullptr) {
      reason = why_no_accelerator();
    } else if (hardware_.accelerators.size() == 1) {
      reason = card_->name + " is the only accelerator";
    } else if (hardware_.ranks.count > 1) {
      reason = str("the turn of local rank ", hardware_.ranks.index);
    } else {
      reason = str(card_->name, " is the first ", card_->integrated ? "" : "discrete ",
                   "GPU with the most memory");
    }
    settings_.device = {card_ != nullptr ? card_->device() : c10::kCPU, reason};
  }

  [[nodiscard]] Setting<Precision> automatic_precision() const {
    if (card_ == nullptr) {
      // Short of matrix units, the casts cost about what the narrower products save.
      const auto& sets = hardware_.cpu.instruction_sets;
      if (std::ranges::find(sets, "amx_bf16") != sets.end()) {
        return {Precision::BF16, "this CPU has AMX matrix units for bf16"};
      }
      return {Precision::FP32, native().bf16 ? "bf16 is native here, but without AMX it pays off "
                                               "only on large models"
                                             : "this CPU is not known to have native bf16"};
    }
    if (native().bf16) return {Precision::BF16, processor() + " has native bf16"};
    if (native().fp16) return {Precision::FP16, processor() + " has native fp16 but not bf16"};
    return {Precision::FP32, processor() + " has no fast half precision"};
  }

  void decide_precision() {
    const auto& asked = request_.precision;
    auto& [precision, reason, applicable] = settings_.precision =
        asked.value ? Setting<Precision>{*asked.value, asked.origin} : automatic_precision();
    if (!detail::is_native(precision, native())) {
      reason += str("; emulated on ", processor());
      settings_.warnings.push_back(str(to_string(precision), " is emulated on ", processor(),
                                       " and may be far slower than fp32"));
    }
    const bool fp16 = precision == Precision::FP16;
    settings_.loss_scaling = {fp16, fp16 ? "small gradients would vanish in fp16"
                                         : str(to_string(precision), " has the range it needs")};
  }

  void decide_memory() {
    uint64_t total = card_ != nullptr ? card_->memory_bytes : hardware_.cpu.memory_bytes;
    std::string source =
        card_ != nullptr ? "the memory of " + card_->device().str() : "main memory";
    const auto limit = hardware_.cpu.cgroup_memory_limit;
    if (card_ == nullptr && limit && (*limit < total || total == 0)) {
      total = *limit;
      source = "the cgroup's memory limit";
    }
    if (const int ranks = hardware_.ranks.count; card_ == nullptr && ranks > 1) {
      total /= ranks;
      source = str("one of ", ranks, " ranks' shares of ", source);
    }
    const auto& asked = request_.memory_fraction;
    const double fraction = asked.value.value_or(1);
    settings_.memory_fraction = {fraction, asked.value ? asked.origin : "no share was requested"};
    if (total == 0) {
      TORCH_CHECK(!asked.value, "memory_fraction cannot be met: the size of ", source,
                  " is unknown");
      settings_.memory_budget = {0, str("the size of ", source, " is unknown"), false};
    } else if (card_ != nullptr && !asked.value) {
      settings_.memory_budget = {0, "LibTorch's own limit stays"};
    } else {
      const auto bytes = static_cast<uint64_t>(fraction * static_cast<double>(total));
      settings_.memory_budget = {
          std::max<uint64_t>(bytes, 1),
          str(fraction * 100, "% of ", source, ", ", detail::format_bytes(total))};
    }
  }

  [[nodiscard]] Setting<int> automatic_threads() const {
    const CpuInfo& cpu = hardware_.cpu;
    Setting<int> threads{cpu.physical_cores, "one for each physical core"};
    const auto lower_to = [&](int limit, const std::string& reason) {
      if (limit < threads.value) threads = {std::max(limit, 1), reason};
    };
    lower_to(cpu.allowed_cores, "one for each physical core that the affinity mask allows");
    // LibTorch splits work evenly, so all cores go at the pace of the slow ones: about 40%.
    int fast = 0;
    for (const CoreKind& kind : cpu.core_kinds) fast += kind.efficiency ? 0 : kind.allowed_cores;
    if (fast > 0 && 5 * fast >= 2 * cpu.allowed_cores) {
      lower_to(fast, "one for each performance core; efficiency cores would hold them back");
    }
    if (const int ranks = hardware_.ranks.on_same_cores; ranks > 1) {
      lower_to(threads.value / ranks, str(ranks, " ranks share ", threads.value, " cores"));
    }
    if (const auto quota = cpu.cgroup_cpu_limit) {
      lower_to(static_cast<int>(*quota / hardware_.ranks.count),
               str("the cgroup's quota is ", *quota, " CPUs"));
    }
    const std::string levels = variable("OMP_NUM_THREADS");
    const int outermost = detail::to_number<int>(levels.substr(0, levels.find(','))).value_or(0);
    if (outermost > 0) lower_to(outermost, "OMP_NUM_THREADS=" + levels);
    return threads;
  }

  void decide_threads() {
    const auto& asked = request_.threads;
    settings_.threads =
        asked.value ? Setting<int>{*asked.value, asked.origin} : automatic_threads();
    const auto& interop = request_.interop_threads;
    settings_.interop_threads = {
        interop.value.value_or(hardware_.libtorch.interop_threads),
        interop.value ? interop.origin : "left as it is: eager training does not use them"};
  }

  /// `obstacle`, unless empty, says why the switch has no meaning here.
  Setting<bool> decide(const char* name, const Asked<bool>& asked, Setting<bool> automatic,
                       const std::string& obstacle = {}) {
    if (!obstacle.empty()) {
      if (asked.value == true)
        settings_.warnings.push_back(str(name, " does not apply: ", obstacle));
      return {false, obstacle, false};
    }
    return asked.value ? Setting<bool>{*asked.value, asked.origin} : std::move(automatic);
  }

  void decide_switches() {
    const LibTorchInfo& now = hardware_.libtorch;
    const auto as_is = [](bool value) { return Setting<bool>{value, "left as LibTorch has it"}; };
    Settings& s = settings_;
    s.deterministic = decide("deterministic", request_.deterministic, as_is(now.deterministic));
    s.tf32 = decide("tf32", request_.tf32,
                    request_.precision.value == Precision::FP32
                        ? Setting<bool>{false, "fp32 was requested, so products keep all its bits"}
                        : Setting<bool>{true, processor() + " has TF32 matrix units"},
                    native().tf32 ? "" : processor() + " has no TF32");
    s.cudnn_benchmark = decide(
        "cudnn_benchmark", request_.cudnn_benchmark,
        s.deterministic.value ? Setting<bool>{false, "its choices would differ from run to run"}
                              : as_is(now.cudnn_benchmark),
        s.device.value.is_cuda() ? "" : "it is for CUDA and ROCm devices");
    TORCH_CHECK(!s.cudnn_benchmark.value || !s.deterministic.value,
                "cudnn_benchmark and deterministic cannot both be on: benchmarking may pick "
                "another algorithm in each run");
    s.onednn = decide("onednn", request_.onednn, as_is(now.onednn),
                      now.has_onednn ? "" : "this LibTorch is built without oneDNN");
    s.flash_attention = decide("flash_attention", request_.flash_attention,
                               as_is(now.flash_attention), flash_attention_obstacle());
    s.channels_last = decide("channels_last", request_.channels_last,
                             {false, "it changes strides, which can break a model's view calls"});
    s.memory_efficient =
        decide("memory_efficient", request_.memory_efficient,
               {true, "reusing large blocks is faster than fresh pages"},
               card_ == nullptr ? "" : "this device's allocator always reuses memory");
    s.gradient_checkpointing = decide("gradient_checkpointing", request_.gradient_checkpointing,
                                      {false, "it saves memory but costs a second forward"});
  }

  [[nodiscard]] std::string flash_attention_obstacle() const {
    if (backend() == Backend::Mps) return "LibTorch has no such switch for MPS";
    // The cards that LibTorch's flash kernels are built for are those with native bf16.
    const bool old_card = card_ != nullptr && !native().bf16;
    return old_card ? "LibTorch has no flash kernel for " + processor() : "";
  }

  void decide_mps_fallback() {
    const std::string text = variable("PYTORCH_ENABLE_MPS_FALLBACK");
    const bool on = !text.empty() && text != "0";
    settings_.mps_fallback =
        decide("mps_fallback", request_.mps_fallback, {on, "follows PYTORCH_ENABLE_MPS_FALLBACK"},
               backend() == Backend::Mps ? "" : "it is for MPS devices");
    TORCH_CHECK(backend() != Backend::Mps || settings_.mps_fallback.value == on,
                "mps_fallback cannot change once LibTorch is loaded; start the program with "
                "PYTORCH_ENABLE_MPS_FALLBACK=",
                on ? 0 : 1);
  }

  const HardwareInfo& hardware_;
  detail::Request request_;
  const AcceleratorInfo* card_ = nullptr;
  Settings settings_;
};

}  // namespace

int detail::usable_cpus(const HardwareInfo& hardware) {
  int cpus = hardware.cpu.allowed_cpus / hardware.ranks.on_same_cores;
  if (const auto quota = hardware.cpu.cgroup_cpu_limit) {
    cpus = std::min(cpus, static_cast<int>(*quota / hardware.ranks.count));
  }
  return std::max(cpus, 1);
}

void detail::keep_requests(HardwareConfig& config, const HardwareConfig& earlier,
                           const Settings& in_effect) {
  if (!config.threads) config.threads = earlier.threads;
  if (!config.memory_efficient) config.memory_efficient = earlier.memory_efficient;
  if (!config.tf32) config.tf32 = earlier.tf32;
  // TF32 is never off by default where it exists, so this is a request too, such as for fp32.
  if (!config.tf32 && in_effect.tf32.applicable && !in_effect.tf32.value) config.tf32 = false;
}

Settings decide_settings(const HardwareInfo& hardware, const HardwareConfig& config) {
  const LocalRanks& ranks = hardware.ranks;
  TORCH_CHECK(ranks.index >= 0 && ranks.index < ranks.count && ranks.on_same_cores >= 1,
              "decide_settings: local rank ", ranks.index, " of ", ranks.count, " is impossible");
  return Decision(hardware, config).make();
}

}  // namespace hearth
