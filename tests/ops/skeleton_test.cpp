#include "ops/skeleton/signature.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

struct Affine {
  Tensor x = {};
  Tensor bias = {};
  double scale = 1;
  bool in_place = false;
  std::vector<Tensor> plan = {};

  struct Results {
    Tensor out = {};
    Tensor stats = {};
  };
};

TEST(Skeleton, NoticesAFieldThatASignatureLeavesOutOrNamesTwice) {
  using Signature = detail::Signature<Affine>;
  const Signature whole{
      .name = "affine",
      .inputs = {{"x", &Affine::x}, {"bias", &Affine::bias}},
      .attributes = {{"scale", &Affine::scale},
                     {"in_place", &Affine::in_place},
                     {"plan", &Affine::plan}},
      .results = {{"out", &Affine::Results::out}, {"stats", &Affine::Results::stats}}};
  EXPECT_TRUE(detail::lists_every_field(whole));
  const std::vector<void (*)(Signature&)> mistakes{
      [](Signature& s) { s.inputs.pop_back(); },
      [](Signature& s) { s.attributes.pop_back(); },
      [](Signature& s) { s.results.pop_back(); },
      [](Signature& s) { s.inputs.back().member = &Affine::x; },
      [](Signature& s) { s.attributes.back().member = &Affine::scale; },
      [](Signature& s) { s.results.back().member = &Affine::Results::out; }};
  for (size_t i = 0; i < mistakes.size(); ++i) {
    Signature wrong = whole;
    mistakes[i](wrong);
    EXPECT_FALSE(detail::lists_every_field(wrong)) << "mistake " << i;
  }
}

}  // namespace
}  // namespace hearth::testing
