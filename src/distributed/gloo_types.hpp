// LibTorch ships ProcessGroupGloo.hpp without the Gloo headers that it includes, so the build
// points those here. These types only let that header parse. Hearth relies on nothing in them, and
// a LibTorch that would make it do so fails to build:
//   - Their functions are not defined, so a call of one does not link.
//   - They are far too large, so `kHoldsNoGlooObject` finds a class that has one as a member.
#pragma once

#include <array>
#include <chrono>
#include <string>
#include <vector>

namespace gloo {

struct UnknownLayout {
  std::array<std::byte, 1 << 20> ballast;
};

template <class T>
inline constexpr bool kHoldsNoGlooObject = sizeof(T) < sizeof(UnknownLayout);

class Context : UnknownLayout {
 public:
  void setTimeout(std::chrono::milliseconds);
};

namespace transport {
class Device;
class UnboundBuffer : UnknownLayout {
 public:
  ~UnboundBuffer();
};
}  // namespace transport

namespace rendezvous {
class Store : UnknownLayout {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous

}  // namespace gloo
