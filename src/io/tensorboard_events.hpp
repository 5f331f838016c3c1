// The records of a TensorBoard event file. Times are seconds since 1970.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace hearth::detail {

/// A file's first record.
std::string file_version_event(double time);

/// Makes the reader forget all that it has read for `step` and later ones. It passes over the first
/// of these in a folder.
std::string session_start_event(double time, int64_t step);

std::string scalar_event(double time, int64_t step, std::string_view tag, float value);

}  // namespace hearth::detail
