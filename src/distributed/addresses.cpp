#include "distributed/addresses.hpp"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <system_error>

namespace hearth::detail {
namespace {

auto look_up(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  TORCH_CHECK_WITH(DistError, status == 0, "ProcessGroup: cannot find the host \"", host,
                   "\": ", gai_strerror(status));
  return std::unique_ptr<addrinfo, void (*)(addrinfo*)>(found, freeaddrinfo);
}

std::string numeric(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

void require(bool succeeded, const std::string& what) {
  const int cause = errno;
  TORCH_CHECK_WITH(DistError, succeeded, "ProcessGroup: ", what, ": ",
                   std::generic_category().message(cause));
}

}  // namespace

std::string resolve(const std::string& host) {
  const auto all = look_up(host, 1);
  const addrinfo* chosen = all.get();
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = all.get();
  return numeric(chosen->ai_addr, chosen->ai_addrlen);
}

int listen_on(const std::string& address, int port) {
  const std::string what = c10::str("rank 0 cannot listen on ", address, " at port ", port);
  const auto where = look_up(address, port);
  const int listener = socket(where->ai_family, SOCK_STREAM, 0);
  require(listener >= 0, what);
  auto close_on_error = c10::make_scope_exit([&] { close(listener); });
  const int on = 1;  // A restarted job need not wait for the old connections to fade.
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  fcntl(listener, F_SETFD, FD_CLOEXEC);
  require(
      bind(listener, where->ai_addr, where->ai_addrlen) == 0 && listen(listener, SOMAXCONN) == 0,
      what);
  close_on_error.release();
  return listener;
}

bool accepts(const std::string& address, int port) {
  const auto where = look_up(address, port);
  const int probe = socket(where->ai_family, SOCK_STREAM, 0);
  require(probe >= 0, "cannot open a socket");
  const timeval patience{.tv_sec = 2, .tv_usec = 0};
  setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
  const bool connected = connect(probe, where->ai_addr, where->ai_addrlen) == 0;
  close(probe);
  return connected;
}

std::string address_towards(const std::string& address) {
  const std::string what = "no route to " + address;
  const auto where = look_up(address, 1);
  const int probe = socket(where->ai_family, SOCK_DGRAM, 0);
  require(probe >= 0, what);
  const auto close_probe = c10::make_scope_exit([&] { close(probe); });
  sockaddr_storage storage{};
  auto* own = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  require(
      connect(probe, where->ai_addr, where->ai_addrlen) == 0 && getsockname(probe, own, &size) == 0,
      what);
  return numeric(own, size);
}

}  // namespace hearth::detail
