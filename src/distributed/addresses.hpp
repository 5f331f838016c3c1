#pragma once

#include <string>

namespace hearth::detail {

/// `host` as a numeric address, IPv4 where it has one. Throws if it has none.
std::string resolve(const std::string& host);

/// A socket that listens on this numeric address alone. LibTorch's own would take every interface.
int listen_on(const std::string& address, int port);

/// Whether something listens there, and answers within two seconds.
bool accepts(const std::string& address, int port);

/// This host's address on the way to a numeric one. Nothing is sent.
std::string address_towards(const std::string& address);

}  // namespace hearth::detail
