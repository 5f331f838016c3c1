#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/rendezvous.hpp"

namespace hearth::detail {

/// Listens on the meeting's own address, or on the interfaces of GLOO_SOCKET_IFNAME.
c10::intrusive_ptr<c10d::Backend> make_gloo(const Meeting& meeting, const Launch& launch,
                                            std::chrono::milliseconds timeout);

/// Major and minor.
using NcclVersion = std::pair<uint64_t, uint64_t>;

/// LibTorch's classes hold structs of NCCL's, to which later versions add fields. With an older
/// header than LibTorch's, Hearth would allocate too little for them, so this throws.
HEARTH_API void check_nccl_header(NcclVersion of_hearth, NcclVersion of_libtorch);

/// RCCL under ROCm. Null in a build without either.
c10::intrusive_ptr<c10d::Backend> make_nccl(const Meeting& meeting, const Launch& launch,
                                            std::chrono::milliseconds timeout);

}  // namespace hearth::detail
