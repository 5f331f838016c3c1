// The version of these headers. The build reads it from here too.
#pragma once

#include <string_view>

// NOLINTBEGIN(modernize-macro-to-enum): `#if` needs macros.
/// The first of the version's three numbers, for use in `#if`.
#define HEARTH_VERSION_MAJOR 0
/// The second of the version's three numbers, for use in `#if`.
#define HEARTH_VERSION_MINOR 1
/// The third of the version's three numbers, for use in `#if`.
#define HEARTH_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)

/// One number that grows with each release: 1.2.3 is 10203.
#define HEARTH_VERSION \
  (HEARTH_VERSION_MAJOR * 10000 + HEARTH_VERSION_MINOR * 100 + HEARTH_VERSION_PATCH)

// The second macro expands the arguments before the first one quotes them.
#define HEARTH_DETAIL_QUOTE(a, b, c) #a "." #b "." #c
#define HEARTH_DETAIL_DOTTED(a, b, c) HEARTH_DETAIL_QUOTE(a, b, c)

/// The version as a string literal, such as "1.2.3".
#define HEARTH_VERSION_STRING \
  HEARTH_DETAIL_DOTTED(HEARTH_VERSION_MAJOR, HEARTH_VERSION_MINOR, HEARTH_VERSION_PATCH)

namespace hearth {

/// The 1 of version 1.2.3. Like the others, it describes the headers and not the loaded library.
inline constexpr int kVersionMajor = HEARTH_VERSION_MAJOR;
/// The 2 of version 1.2.3.
inline constexpr int kVersionMinor = HEARTH_VERSION_MINOR;
/// The 3 of version 1.2.3.
inline constexpr int kVersionPatch = HEARTH_VERSION_PATCH;
/// The version as text, such as "1.2.3".
inline constexpr std::string_view kVersion = HEARTH_VERSION_STRING;

}  // namespace hearth
