#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <hearth/data/graph_files.hpp>
#include <torch/types.h>

namespace example {

/// A citation-like graph of Cora's size, the same on every run. Most edges stay within a class, and
/// a node's few words only hint at its class, so a model must use the edges to do well.
inline hearth::data::NodeDataset generated_graph() {
  constexpr int64_t kClasses = 7;
  constexpr int64_t kNodes = kClasses * 400;
  constexpr int64_t kVocabulary = kClasses * 200;
  constexpr int64_t kWords = 18;
  constexpr int64_t kLinks = 3;
  const at::Generator random = at::detail::createCPUGenerator(/*seed_val=*/7);
  const auto draw = [&](int64_t below, int64_t count) {
    return at::randint(below, {count}, random, at::kLong);
  };
  // An id below `limit` for each of `nodes`, in that node's class with at least the given chance.
  const auto related = [&](const at::Tensor& nodes, int64_t limit, double chance) {
    const int64_t count = nodes.numel();
    return at::where(at::rand({count}, random) < chance,
                     draw(limit / kClasses, count) * kClasses + nodes % kClasses,
                     draw(limit, count));
  };

  const at::Tensor ids = at::arange(kNodes);
  const at::Tensor citing = ids.repeat(kLinks);
  const at::Tensor links = at::stack({citing, related(citing, kNodes, 0.8)});
  const at::Tensor authors = ids.repeat(kWords);
  const at::Tensor words = at::stack({authors, related(authors, kVocabulary, 0.3)});
  return {
      .edge_index = at::cat({links, links.flip(0)}, 1),
      .edge_weight = {},
      .features =
          at::sparse_coo_tensor(words, at::ones(words.size(1)), {kNodes, kVocabulary}).coalesce(),
      .labels = ids % kClasses,
      .train = ids.slice(0, 0, 140),
      .validation = ids.slice(0, 140, 640),
      .test = ids.slice(0, -1000),
      .num_classes = kClasses};
}

}  // namespace example
