// A stand-in on the CPU for the graphs of CUDA and ROCm.
#pragma once

#include <functional>

namespace hearth::testing {

/// Records the LibTorch ops that `work` calls, and returns a function that launches them again.
/// As on a card:
///   - recording leaves all tensors and the generator as they were;
///   - a replay runs no host code, so numbers and branches stay as they were recorded;
///   - a replay reads and writes the recorded memory, wherever a tensor has since moved.
/// A value that the host reads while recording is NaN, since no op has run to give it.
std::function<void()> capture_fake_graph(const std::function<void()>& work);

}  // namespace hearth::testing
