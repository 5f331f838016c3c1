#pragma once

#include <hearth/data/graph_files.hpp>

#include "data/node_ids.hpp"

namespace hearth::data::detail {

const std::vector<Role>& edge_roles();

/// With `nodes`, ids are text, and must be among them. Adds to `report`, not to the result's.
EdgeList read_edges(const std::filesystem::path& path, const EdgeListOptions& options,
                    const Names* nodes, ReadReport& report);

}  // namespace hearth::data::detail
