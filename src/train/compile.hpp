// What the two kinds of compilation share.
#pragma once

#include <hearth/train/compile.hpp>

namespace hearth::detail {

inline bool same_shapes(const std::vector<at::Tensor>& a, const std::vector<at::Tensor>& b) {
  return std::ranges::equal(a, b, [](const at::Tensor& x, const at::Tensor& y) {
    return x.defined() && y.defined() && x.sizes() == y.sizes() && x.dtype() == y.dtype() &&
           x.device() == y.device() && x.layout() == y.layout();
  });
}

inline std::string first_line(const std::exception& error) {
  const std::string message = error.what();
  return message.substr(0, message.find('\n'));
}

using GraphCapture = std::function<std::function<void()>(const std::function<void()>&)>;

/// For tests: makes CPU steps record through `capture`, or for an empty one stops that.
HEARTH_API void emulate_graph_capture(GraphCapture capture);

}  // namespace hearth::detail
