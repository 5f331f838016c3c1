#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace hearth::detail {

/// Asks Linux to back the whole 2 MiB pages inside a block with huge pages. It is only advice.
inline void advise_huge_pages([[maybe_unused]] void* block, [[maybe_unused]] std::size_t bytes) {
#ifdef __linux__
  constexpr std::size_t kPage = std::size_t{2} << 20;
  if (bytes < 2 * kPage) return;
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(block) % kPage;
  madvise(static_cast<char*>(block) + lead, (bytes - lead) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

}  // namespace hearth::detail
