#pragma once

#include <hearth/ops/rotary.hpp>

namespace hearth::detail {

/// `rotary_frequencies` for the heads of `x`, on its device. They are made once and then shared, so
/// a call launches nothing and no layer holds a buffer that a cast to half precision would spoil.
at::Tensor frequencies_for(const at::Tensor& x, double base,
                           const std::optional<Llama3Scaling>& scaling);

}  // namespace hearth::detail
