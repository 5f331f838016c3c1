#pragma once

#include <hearth/data/graph_files.hpp>

#include <ostream>

#include "generated_graph.hpp"

namespace example {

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
  notes << data.report.text() << data.num_nodes() << " nodes, " << data.edge_index.size(1)
        << " edges, " << data.features.size(1) << " features, " << data.num_classes << " classes\n";
  return data;
}

}  // namespace example
