#pragma once

#include <filesystem>

namespace hearth::detail {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";

/// The folder of the model that the adapter in `folder` was trained on. Throws if there is none on
/// this machine.
std::filesystem::path base_of_adapter(const std::filesystem::path& folder);

}  // namespace hearth::detail
