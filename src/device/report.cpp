#include <c10/util/StringUtil.h>
#include <fmt/format.h>
#include <hearth/device/report.hpp>
#include <nlohmann/json.hpp>

#include "device/installed_gpus.hpp"
#include "device/text.hpp"

namespace hearth {
namespace {

using c10::str;
using detail::format_bytes;
using OrderedJson = nlohmann::ordered_json;

template <class F>
void for_each_setting(const Settings& s, const F& visit) {
  visit("device", s.device);
  visit("precision", s.precision);
  visit("loss_scaling", s.loss_scaling);
  visit("memory_fraction", s.memory_fraction);
  visit("memory_budget", s.memory_budget);
  visit("threads", s.threads);
  visit("interop_threads", s.interop_threads);
  visit("tf32", s.tf32);
  visit("cudnn_benchmark", s.cudnn_benchmark);
  visit("onednn", s.onednn);
  visit("flash_attention", s.flash_attention);
  visit("channels_last", s.channels_last);
  visit("deterministic", s.deterministic);
  visit("mps_fallback", s.mps_fallback);
  visit("memory_efficient", s.memory_efficient);
  visit("gradient_checkpointing", s.gradient_checkpointing);
}

std::string as_text(bool value) { return value ? "on" : "off"; }
std::string as_text(uint64_t bytes) { return bytes > 0 ? format_bytes(bytes) : "none"; }
std::string as_text(Precision value) { return std::string(to_string(value)); }
std::string as_text(const auto& value) { return str(value); }

OrderedJson as_json(c10::Device device) { return device.str(); }
OrderedJson as_json(Precision value) { return to_string(value); }
OrderedJson as_json(const auto& value) { return value; }

template <class T>
OrderedJson as_json(const std::optional<T>& value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

std::vector<std::string> names(NativePrecisions native) {
  std::vector<std::string> all{"fp32"};
  if (native.tf32) all.emplace_back("tf32");
  if (native.fp16) all.emplace_back("fp16");
  if (native.bf16) all.emplace_back("bf16");
  return all;
}

std::string counted(int count, const char* noun) {
  return str(count, ' ', noun, count == 1 ? "" : "s");
}

void row(std::string& out, const std::string& label, const std::string& text) {
  if (!text.empty()) out += fmt::format("  {:24}{}\n", label, text);
}

void write_cpu(std::string& out, const CpuInfo& cpu) {
  row(out, "CPU",
      cpu.architecture.empty() ? cpu.model : str(cpu.model, " (", cpu.architecture, ")"));
  row(out, "layout",
      str(counted(cpu.packages, "package"), ", ", counted(cpu.numa_nodes, "NUMA node"), ", ",
          counted(cpu.physical_cores, "core"), ", ", counted(cpu.logical_cpus, "hardware thread")));
  std::vector<std::string> parts;
  parts.reserve(cpu.core_kinds.size());
  for (const CoreKind& kind : cpu.core_kinds) {
    parts.push_back(counted(kind.cores, kind.efficiency ? "efficiency core" : "performance core"));
  }
  row(out, "core kinds", c10::Join(", ", parts));
  parts.clear();
  for (const CacheLevel& cache : cpu.caches) {
    parts.push_back(str('L', cache.level, ' ', cache.count, " x ", format_bytes(cache.bytes)));
  }
  row(out, "caches", c10::Join(", ", parts));
  row(out, "instructions", c10::Join(" ", cpu.instruction_sets));
  row(out, "memory", cpu.memory_bytes > 0 ? format_bytes(cpu.memory_bytes) : "unknown");
  parts.clear();
  if (cpu.allowed_cpus < cpu.logical_cpus) {
    parts.push_back("affinity of " + counted(cpu.allowed_cores, "core"));
  }
  if (cpu.cgroup_cpu_limit)
    parts.push_back(str("cgroup quota of ", *cpu.cgroup_cpu_limit, " CPUs"));
  if (cpu.cgroup_memory_limit) {
    parts.push_back("cgroup memory of " + format_bytes(*cpu.cgroup_memory_limit));
  }
  row(out, "limits", parts.empty() ? "none" : c10::Join(", ", parts));
}

OrderedJson cpu_json(const CpuInfo& cpu) {
  OrderedJson kinds = OrderedJson::array();
  for (const CoreKind& kind : cpu.core_kinds) {
    kinds.push_back({{"efficiency", kind.efficiency},
                     {"cores", kind.cores},
                     {"allowed_cores", kind.allowed_cores}});
  }
  OrderedJson caches = OrderedJson::array();
  for (const CacheLevel& cache : cpu.caches) {
    caches.push_back({{"level", cache.level}, {"bytes", cache.bytes}, {"count", cache.count}});
  }
  return {{"model", cpu.model},
          {"architecture", cpu.architecture},
          {"packages", cpu.packages},
          {"numa_nodes", cpu.numa_nodes},
          {"physical_cores", cpu.physical_cores},
          {"logical_cpus", cpu.logical_cpus},
          {"allowed_cores", cpu.allowed_cores},
          {"allowed_cpus", cpu.allowed_cpus},
          {"core_kinds", kinds},
          {"caches", caches},
          {"instruction_sets", cpu.instruction_sets},
          {"memory_bytes", cpu.memory_bytes},
          {"cgroup_cpu_limit", as_json(cpu.cgroup_cpu_limit)},
          {"cgroup_memory_limit", as_json(cpu.cgroup_memory_limit)}};
}

}  // namespace

std::string hardware_report(const HardwareInfo& hardware, const Settings& settings) {
  std::string out = "Machine\n";
  write_cpu(out, hardware.cpu);
  for (const AcceleratorInfo& card : hardware.accelerators) {
    row(out, card.device().str(),
        str(card.name, " (", vendor_of(card.backend), ' ', card.architecture,
            card.integrated ? ", integrated" : "", "), ", format_bytes(card.memory_bytes),
            ", wave width ", card.wave_width, ", ",
            c10::Join(" ", names(native_precisions(card)))));
  }
  for (const InstalledGpu& card : hardware.installed_gpus) {
    const std::string reason = detail::why_unused(hardware, card);
    if (reason.empty()) continue;
    row(out, "unused GPU", str(vendor_of(card.backend), " at ", card.pci_address, ": ", reason));
  }
  std::map<std::string, int> listed;
  for (const std::string& name : hardware.topology_gpus) ++listed[name];
  for (const auto& [name, count] : listed) row(out, "GPUs in the file", str(count, " x ", name));
  row(out, "LibTorch",
      str(hardware.libtorch.version, " for ", to_string(hardware.libtorch.backend)));
  out += "Settings\n";
  for_each_setting(settings, [&](const char* name, const auto& setting) {
    const std::string value = setting.applicable ? as_text(setting.value) : "n/a";
    row(out, name, fmt::format("{:10} {}", value, setting.reason));
  });
  for (const std::string& warning : settings.warnings) out += fmt::format("Warning: {}\n", warning);
  return out;
}

std::string hardware_report_json(const HardwareInfo& hardware, const Settings& settings) {
  OrderedJson report{{"cpu", cpu_json(hardware.cpu)}, {"accelerators", OrderedJson::array()}};
  for (const AcceleratorInfo& card : hardware.accelerators) {
    report["accelerators"].push_back({{"device", card.device().str()},
                                      {"backend", to_string(card.backend)},
                                      {"vendor", vendor_of(card.backend)},
                                      {"name", card.name},
                                      {"architecture", card.architecture},
                                      {"memory_bytes", card.memory_bytes},
                                      {"wave_width", card.wave_width},
                                      {"integrated", card.integrated},
                                      {"native_precisions", names(native_precisions(card))}});
  }
  OrderedJson& unused = report["unused_gpus"] = OrderedJson::array();
  for (const InstalledGpu& card : hardware.installed_gpus) {
    const std::string reason = detail::why_unused(hardware, card);
    if (reason.empty()) continue;
    unused.push_back({{"vendor", vendor_of(card.backend)},
                      {"pci_address", card.pci_address},
                      {"reason", reason}});
  }
  report["topology_gpus"] = hardware.topology_gpus;
  report["libtorch"] = {{"version", hardware.libtorch.version},
                        {"backend", to_string(hardware.libtorch.backend)}};
  for_each_setting(settings, [&](const char* name, const auto& setting) {
    report["settings"][name] = setting.applicable ? as_json(setting.value) : OrderedJson();
    report["reasons"][name] = setting.reason;
  });
  report["warnings"] = settings.warnings;
  return report.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

void log_hardware_info() {
  const HardwareInfo hardware = probe_hardware();
  std::string report = "\n" + hardware_report(hardware, decide_settings(hardware));
  report.pop_back();
  detail::log(LogLevel::Info, report);
}

}  // namespace hearth
