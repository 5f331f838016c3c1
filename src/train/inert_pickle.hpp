// Reads a Python pickle as plain data, so that nothing that it names is ever looked up or called.
#pragma once

#include <ATen/core/ivalue.h>

namespace hearth::detail {

/// Takes protocol 2, which `torch.save` writes. What is not plain data comes back so:
///
///     a class or function      the string "module.name"
///     a call, or a new object  the tuple (function, arguments)
///     an object with state     the tuple (object, state)
///     a persistent id          the id
///     an OrderedDict           a dict
c10::IValue read_inert_pickle(std::string_view pickle);

}  // namespace hearth::detail
