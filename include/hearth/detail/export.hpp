#pragma once

/// Marks what the shared libraries export. Everything else in them is hidden.
/// On Apple silicon a class needs it too if another library casts to it, even a header-only one.
#define HEARTH_API __attribute__((visibility("default")))
