// Readers for edge lists, Matrix Market and NumPy files, and node-classification folders.
//
// A bad file throws c10::Error with one line that names the file, the place and the cause.
// docs/data.md has the formats and their limits.
#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/data/read_report.hpp>
#include <hearth/data/text_options.hpp>
#include <hearth/detail/export.hpp>

#include <filesystem>
#include <optional>

namespace hearth::data {

/// Whether a row of an edge list stands for one direction or for both.
enum class EdgeDirection : std::uint8_t {
  Auto,        ///< Edges are directed, unless the file says otherwise.
  Directed,    ///< Each row is one edge, whatever the file says.
  Undirected,  ///< An edge's reverse is added, unless the file has that too.
};

/// Tells `read_edge_list` what it cannot, or should not, work out from the file.
struct EdgeListOptions {
  /// Renumbers the ids that occur as 0, 1, ... in ascending order.
  bool compact_ids = false;
  /// Ids must be below this. Without it, the count is the largest id plus one.
  std::optional<int64_t> num_nodes = {};
  /// Set it where the numbers leave open what 1,234 means.
  DecimalMark decimal_mark = DecimalMark::Auto;
  ColumnChoices columns = {};  ///< The roles are source, target, weight and direction.
  /// The text's encoding, such as "windows-1252". Without it, ICU detects it.
  std::string encoding = {};
  EdgeDirection direction = EdgeDirection::Auto;  ///< It says whether each edge's reverse is added.
  /// Takes ids as text, even if most of them are numbers.
  bool text_ids = false;
};

/// A graph as `read_edge_list` read it. Its tensors are on the CPU.
struct EdgeList {
  /// The edges: int64 [2, E], in the file's order. Added reverses come last.
  at::Tensor edge_index;
  at::Tensor edge_weight;  ///< The weights: float32 [E]. It is undefined where the file has none.
  at::Tensor node_ids;     ///< With `compact_ids`: each node's id in the file.
  int64_t num_nodes = 0;   ///< Every index in `edge_index` is below this.
  /// Where ids are text: each node's id in the file, in the order of first appearance.
  std::vector<std::string> node_names = {};
  ReadReport report = {};  ///< What the reader left unused, and what it assumed.
};

/// Reads a table with source and target columns, headerless text as SNAP and NetworkX write it, or
/// an adjacency matrix in Matrix Market's format.
HEARTH_API EdgeList read_edge_list(const std::filesystem::path& file,
                                   const EdgeListOptions& options = {});

/// Reads a real, integer or pattern matrix: a coalesced sparse COO tensor for the coordinate
/// format, and a dense one for the array format. Symmetric matrices come back whole.
HEARTH_API at::Tensor read_matrix_market(const std::filesystem::path& file,
                                         at::ScalarType dtype = at::kFloat);

/// Maps a NumPy `.npy` file into memory, so it may be larger than that. Rows are read when they are
/// used, and the system drops them again as it needs to. Writes to the tensor never reach the file.
/// The file must not shrink or be rewritten in place while the tensor lives.
HEARTH_API at::Tensor map_npy(const std::filesystem::path& file);

/// A graph for node classification.
struct NodeDataset {
  at::Tensor edge_index;   ///< The edges: int64 [2, E], with the sources in row 0.
  at::Tensor edge_weight;  ///< The weights: float32 [E]. It is undefined where the file has none.
  /// A row for each node: [N, F]. It is float32, sparse or dense, or a mapped `.npy` file.
  at::Tensor features;
  at::Tensor labels;  ///< Each node's class: int64 [N], and -1 where a node has none.
  at::Tensor train;   ///< The indices of the nodes to train on, ascending.
  /// The indices of the nodes that guide choices such as when to stop, ascending.
  at::Tensor validation;
  at::Tensor test;          ///< The indices of the nodes for the final score, ascending.
  int64_t num_classes = 0;  ///< Every label is below this.
  std::vector<std::string> node_names = {};   ///< Where ids are text: each node's id.
  std::vector<std::string> class_names = {};  ///< Where labels are text: each class's, sorted.
  ReadReport report = {};                     ///< What the reader left unused, and what it assumed.

  /// Returns N, which includes the nodes without a label or an edge.
  [[nodiscard]] int64_t num_nodes() const { return labels.size(0); }

  /// Returns the dataset with all its tensors on `device`.
  [[nodiscard]] NodeDataset to(c10::Device device) const {
    NodeDataset moved = *this;
    for (at::Tensor* tensor : {&moved.edge_index, &moved.edge_weight, &moved.features,
                               &moved.labels, &moved.train, &moved.validation, &moved.test}) {
      if (tensor->defined()) *tensor = tensor->to(device);
    }
    return moved;
  }
};

/// The options of `read_node_dataset`. They work as in `EdgeListOptions`, for all tables of the
/// folder.
struct NodeDatasetOptions {
  /// Set it where the numbers leave open what 1,234 means.
  DecimalMark decimal_mark = DecimalMark::Auto;
  ColumnChoices columns = {};  ///< An edge list's roles, and id, label, split and feature-id.
  /// The text's encoding, such as "windows-1252". Without it, ICU detects it.
  std::string encoding = {};
  EdgeDirection direction = EdgeDirection::Auto;  ///< It says whether each edge's reverse is added.
  bool text_ids = false;  ///< Takes ids as text, even if most of them are numbers.
};

/// Reads a folder that holds the files edges, nodes and features. Errors name the file and the
/// place.
HEARTH_API NodeDataset read_node_dataset(const std::filesystem::path& folder,
                                         const NodeDatasetOptions& options);
/// Does the same with the default options, apart from the decimal mark.
HEARTH_API NodeDataset read_node_dataset(const std::filesystem::path& folder,
                                         DecimalMark decimal_mark = DecimalMark::Auto);

}  // namespace hearth::data
