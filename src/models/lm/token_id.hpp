#pragma once

#include <c10/util/Exception.h>

namespace hearth::detail {

inline void check_token_id(const char* caller, int64_t id, int64_t vocabulary) {
  TORCH_CHECK(id >= 0 && id < vocabulary, caller, ": the token id ", id,
              " is outside the model's vocabulary, 0 to ", vocabulary - 1);
}

}  // namespace hearth::detail
