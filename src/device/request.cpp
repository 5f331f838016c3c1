#include "device/request.hpp"

#include <c10/util/Exception.h>

#include "device/text.hpp"

namespace hearth {
namespace {

using detail::Asked;

std::optional<Precision> find_precision(std::string_view text) {
  for (const Precision p : {Precision::Auto, Precision::FP32, Precision::FP16, Precision::BF16}) {
    if (detail::lower(text) == to_string(p)) return p;
  }
  return std::nullopt;
}

std::optional<bool> find_switch(const std::string& text) {
  if (text == "1" || text == "true" || text == "on" || text == "yes") return true;
  if (text == "0" || text == "false" || text == "off" || text == "no") return false;
  return std::nullopt;
}

struct Reader {
  const std::map<std::string, std::string>& environment;

  template <class T, class Parse>
  Asked<T> get(const std::optional<T>& field, const std::string& name, Parse parse,
               const char* expected) const {
    if (field) return {field, "requested"};
    const auto variable = environment.find("HEARTH_" + name);
    if (variable == environment.end()) return {};
    const std::string text = detail::lower(variable->second);
    if (text.empty() || text == "auto") return {};
    const std::string setting = variable->first + "=" + variable->second;
    const std::optional<T> value = parse(text);
    TORCH_CHECK(value, setting, ": expected ", expected);
    return {value, "requested by " + setting};
  }

  [[nodiscard]] Asked<bool> flag(std::optional<bool> field, const std::string& name) const {
    return get(field, name, find_switch, "on or off");
  }

  [[nodiscard]] Asked<int> count(std::optional<int> field, const std::string& name) const {
    Asked<int> asked = get(field, name, detail::to_number<int>, "a whole number");
    TORCH_CHECK(asked.value.value_or(1) >= 1, detail::lower(name), " is ", asked.value.value_or(1),
                " (", asked.origin, "); expected at least 1");
    return asked;
  }
};

template <class T>
std::optional<T> unless(const T& value, const T& automatic) {
  return value == automatic ? std::nullopt : std::optional(value);
}

}  // namespace

std::string_view to_string(Precision precision) {
  constexpr std::array kNames{"auto", "fp32", "fp16", "bf16"};
  return kNames.at(static_cast<size_t>(precision));
}

Precision parse_precision(std::string_view text) {
  const auto precision = find_precision(text);
  TORCH_CHECK(precision, "unknown precision \"", text, "\"; expected auto, fp32, fp16 or bf16");
  return precision.value_or(Precision::Auto);
}

detail::Request::Request(const HardwareConfig& config,
                         const std::map<std::string, std::string>& environment) {
  const Reader read{environment};
  device = read.get(
      unless<std::string>(lower(config.device.name), "auto"), "DEVICE",
      [](const std::string& text) { return text; }, "a device");
  precision = read.get(unless(config.precision, Precision::Auto), "PRECISION", find_precision,
                       "auto, fp32, fp16 or bf16");
  memory_fraction = read.get(config.memory_fraction, "MEMORY_FRACTION", to_number<double>,
                             "a number such as 0.8");
  const double fraction = memory_fraction.value.value_or(1);
  TORCH_CHECK(fraction > 0 && fraction <= 1, "memory_fraction is ", fraction, " (",
              memory_fraction.origin, "); expected a value above 0 and up to 1");
  threads = read.count(config.threads, "THREADS");
  interop_threads = read.count(config.interop_threads, "INTEROP_THREADS");
  tf32 = read.flag(config.tf32, "TF32");
  cudnn_benchmark = read.flag(config.cudnn_benchmark, "CUDNN_BENCHMARK");
  onednn = read.flag(config.onednn, "ONEDNN");
  flash_attention = read.flag(config.flash_attention, "FLASH_ATTENTION");
  channels_last = read.flag(config.channels_last, "CHANNELS_LAST");
  deterministic = read.flag(config.deterministic, "DETERMINISTIC");
  mps_fallback = read.flag(config.mps_fallback, "MPS_FALLBACK");
  memory_efficient = read.flag(config.memory_efficient, "MEMORY_EFFICIENT");
  gradient_checkpointing = read.flag(config.gradient_checkpointing, "GRADIENT_CHECKPOINTING");
  log_level =
      read.get(config.log_level, "LOG_LEVEL", find_log_level, "debug, info, warning, error or off");
}

}  // namespace hearth
