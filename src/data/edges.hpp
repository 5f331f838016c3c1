// Edges as they are read, and what is done to them before they become tensors.
#pragma once

#include <hearth/data/graph_files.hpp>

#include "data/tensors.hpp"

namespace hearth::data::detail {

class Edges {
 public:
  void add(int64_t source, int64_t target, std::optional<float> weight, bool undirected) {
    if (weight) {
      weights_.resize(sources_.size(), 1);
      weights_.push_back(*weight);
    }
    weighted_rows_ += weight ? 1 : 0;
    sources_.push_back(source);
    targets_.push_back(target);
    undirected_.push_back(undirected);
  }

  /// Whether only some edges have a weight. The others get 1.
  [[nodiscard]] bool is_partly_weighted() const {
    return weighted_rows_ > 0 && weighted_rows_ < sources_.size();
  }

  /// Leaves this empty. `weighted` gives even no edges a tensor of weights.
  EdgeList finish(bool weighted, bool compact_ids) {
    weighted = weighted || weighted_rows_ > 0;
    if (weighted) weights_.resize(sources_.size(), 1);
    EdgeList list;
    if (compact_ids) list.node_ids = to_tensor(compact());
    add_reverses();
    if (weighted) list.edge_weight = to_tensor(std::move(weights_));
    list.edge_index = at::empty({2, std::ssize(sources_)}, at::kLong);
    for (const int64_t end : {0, 1}) {
      std::vector<int64_t> ids = std::move(end == 0 ? sources_ : targets_);
      list.edge_index[end].copy_(view_of(ids));
      if (!ids.empty()) list.num_nodes = std::max(list.num_nodes, std::ranges::max(ids) + 1);
    }
    return list;
  }

 private:
  /// The ids are below 2³¹ by now.
  void add_reverses() {
    if (std::find(undirected_.begin(), undirected_.end(), true) == undirected_.end()) return;
    const auto key = [](int64_t source, int64_t target) { return source << 32 | target; };
    std::vector<int64_t> listed(sources_.size());
    std::ranges::transform(sources_, targets_, listed.begin(), key);
    std::ranges::sort(listed);
    for (size_t edge = 0; edge < listed.size(); ++edge) {
      const int64_t source = targets_[edge];
      const int64_t target = sources_[edge];
      if (!undirected_[edge] || std::ranges::binary_search(listed, key(source, target))) continue;
      sources_.push_back(source);
      targets_.push_back(target);
      if (!weights_.empty()) weights_.push_back(weights_[edge]);
    }
  }

  /// Renumbers the ids in place, and returns those that occurred.
  std::vector<int64_t> compact() {
    std::vector<int64_t> ids;
    for (const auto* column : {&sources_, &targets_}) {
      ids.insert(ids.end(), column->begin(), column->end());
      std::ranges::sort(ids);
      ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
      ids.shrink_to_fit();
    }
    for (auto* column : {&sources_, &targets_}) {
      for (int64_t& id : *column) id = std::ranges::lower_bound(ids, id) - ids.begin();
    }
    return ids;
  }

  std::vector<int64_t> sources_;
  std::vector<int64_t> targets_;
  std::vector<float> weights_;
  std::vector<bool> undirected_;
  size_t weighted_rows_ = 0;
};

}  // namespace hearth::data::detail
