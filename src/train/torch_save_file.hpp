// A state dict as Python's `torch.save` writes it.
#pragma once

#include "train/stored_tensor.hpp"

namespace hearth::detail {

/// Whether the file begins as one of `torch.save` does, in the present format or the legacy one.
bool is_torch_save(const ByteSource& source);

/// Checks every tensor against its storage. A contiguous one stays in the file, and the storage of
/// any other is read now.
StoredMap open_torch_save(const std::shared_ptr<const ByteSource>& source);

}  // namespace hearth::detail
