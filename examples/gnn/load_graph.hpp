#pragma once

#include <hearth/data/graph_files.hpp>

#include <ostream>

#include "generated_graph.hpp"

namespace example {

/// Only a mapped array can hold NaN. One that may not fit in memory is not read through for this.
inline void check_finite(const at::Tensor& features, const std::string& folder) {
  constexpr size_t kLargestBytes = size_t{4} << 30;
  constexpr int64_t kValuesAtOnce = 1 << 22;
  if (features.is_sparse() || features.nbytes() > kLargestBytes) return;
  const int64_t rows = kValuesAtOnce / (features.size(1) + 1) + 1;
  for (int64_t first = 0; first < features.size(0); first += rows) {
    const at::Tensor bad =
        features.slice(0, first, first + rows).isfinite().logical_not_().nonzero();
    TORCH_CHECK(bad.size(0) == 0, folder, ": feature ", bad[0][1].item<int64_t>(), " of node ",
                first + bad[0][0].item<int64_t>(), " is not finite");
  }
}

/// Reads the folder, or without one generates a graph, and says what it holds.
inline hearth::data::NodeDataset load_graph(const std::optional<std::string>& folder,
                                            const hearth::data::NodeDatasetOptions& options,
                                            std::ostream& notes) {
  if (!folder) notes << "No --data was given, so this trains on a generated graph.\n";
  hearth::data::NodeDataset data =
      folder ? hearth::data::read_node_dataset(*folder, options) : generated_graph();
  for (const auto& [name, nodes] :
       {std::pair{"train", data.train}, {"val", data.validation}, {"test", data.test}}) {
    TORCH_CHECK(nodes.numel() > 0, folder.value_or(""), ": no node is in the ", name, " split");
  }
  check_finite(data.features, folder.value_or(""));
  notes << data.report.text() << data.num_nodes() << " nodes, " << data.edge_index.size(1)
        << " edges, " << data.features.size(1) << " features, " << data.num_classes << " classes\n";
  return data;
}

}  // namespace example
