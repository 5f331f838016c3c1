#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/rendezvous.hpp"

namespace hearth::detail {

/// Listens on the meeting's own address, or on the interfaces of GLOO_SOCKET_IFNAME.
c10::intrusive_ptr<c10d::Backend> make_gloo(const Meeting& meeting, const Launch& launch,
                                            std::chrono::milliseconds timeout);

/// RCCL under ROCm. Null in a build without either.
c10::intrusive_ptr<c10d::Backend> make_nccl(const Meeting& meeting, const Launch& launch,
                                            std::chrono::milliseconds timeout);

}  // namespace hearth::detail
