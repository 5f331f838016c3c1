// Records the memory accesses of emulated kernels.
#pragma once

#include <cstdint>

namespace hearth::emulator {

enum class Access : uint8_t { Load, Store, LoadMatrices };

/// One lane's part of a memory instruction, in shared or in global memory.
inline void note_access(Access /*kind*/, const void* /*address*/, int /*bytes*/) {}

}  // namespace hearth::emulator
