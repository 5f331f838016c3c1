// The version of these headers. The build reads it from here too.
#pragma once

#include <string_view>

// NOLINTBEGIN(modernize-macro-to-enum): `#if` needs macros.
#define HEARTH_VERSION_MAJOR 0
#define HEARTH_VERSION_MINOR 1
#define HEARTH_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

/// One number that grows with each release: 1.2.3 is 10203.
#define HEARTH_VERSION \
  (HEARTH_VERSION_MAJOR * 10000 + HEARTH_VERSION_MINOR * 100 + HEARTH_VERSION_PATCH)

// The second macro expands the arguments before the first one quotes them.
#define HEARTH_DETAIL_QUOTE(a, b, c) #a "." #b "." #c
#define HEARTH_DETAIL_DOTTED(a, b, c) HEARTH_DETAIL_QUOTE(a, b, c)

/// Such as "1.2.3".
#define HEARTH_VERSION_STRING \
  HEARTH_DETAIL_DOTTED(HEARTH_VERSION_MAJOR, HEARTH_VERSION_MINOR, HEARTH_VERSION_PATCH)

namespace hearth {

inline constexpr int kVersionMajor = HEARTH_VERSION_MAJOR;
inline constexpr int kVersionMinor = HEARTH_VERSION_MINOR;
inline constexpr int kVersionPatch = HEARTH_VERSION_PATCH;
inline constexpr std::string_view kVersion = HEARTH_VERSION_STRING;

}  // namespace hearth
