#include <ATen/ops/_unique.h>
#include <ATen/ops/stack.h>
#include <hearth/data/graph_files.hpp>

#include <cmath>
#include <limits>

#include "data/numbers.hpp"
#include "data/table.hpp"
#include "data/tensors.hpp"

namespace hearth::data {
namespace {

namespace fs = std::filesystem;
using c10::str;
using detail::ColumnNames;
using detail::Table;
using detail::to_tensor;

constexpr int64_t kMaxNodes = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxClasses = 1 << 20;

int64_t id_below(Table& table, size_t column, int64_t limit, const char* why) {
  const int64_t id = table.integer(column);
  if (id < 0 || id >= limit) table.reject(column, str("0 to ", limit - 1, why));
  return id;
}

/// Without a header, a row is two ids and perhaps more. Any row with two numbers in front counts,
/// so that a bad first row is reported and not passed over as a title.
bool starts_with_two_numbers(const std::vector<std::string_view>& fields) {
  return fields.size() >= 2 && detail::plain_number<double>(fields[0]) &&
         detail::plain_number<double>(fields[1]);
}

/// Two columns under any names are the source and the target. A third could be anything, and a
/// line above that starts with a number is a damaged row.
void check_order_is_known(const Table& table, const ColumnNames& weight_names) {
  const char* advice = "; add a header that names the source and target columns";
  if (table.width() > 3) table.fail(str("the row has ", table.width(), " fields", advice));
  const auto above = table.above();
  if (!above || above->fields().size() != table.width() || above->fields().back().empty()) return;
  const auto& fields = above->fields();
  if (detail::plain_number<double>(fields[0])) above->fail("expected two node ids");
  if (table.width() == 3 && above->delimiter() != detail::kBlanks &&
      std::ranges::count(weight_names, detail::normalized(fields[2])) == 0) {
    above->fail(str("these names do not say which column is which", advice));
  }
}

fs::path find_table(const fs::path& folder, const std::string& stem) {
  for (const char* extension : {".csv", ".tsv", ".txt"}) {
    if (fs::exists(folder / (stem + extension))) return folder / (stem + extension);
  }
  TORCH_CHECK(false, folder.string(), ": the folder has no ", stem, ".csv, .tsv or .txt");
}

enum class Split : uint8_t { None, Train, Validation, Test };

Split read_split(const Table& table, size_t column) {
  const std::string name = detail::normalized(table.text(column));
  if (name == "train" || name == "training") return Split::Train;
  if (name == "val" || name == "valid" || name == "validation" || name == "dev") {
    return Split::Validation;
  }
  if (name == "test" || name == "testing") return Split::Test;
  if (!table.text(column).empty() && name != "none" && name != "unused" && name != "na" &&
      name != "null") {
    table.reject(column, "train, val, test or none");
  }
  return Split::None;
}

void read_nodes(const fs::path& file, int64_t nodes, DecimalMark mark, NodeDataset& dataset) {
  const ColumnNames id_names{"id", "nodeid", "node"};
  const ColumnNames label_names{"label", "class", "y"};
  const ColumnNames split_names{"split", "set"};
  Table table(file,
              {.required = {id_names, label_names, split_names},
               .description = "a header with the columns id, label and split"},
              mark);
  struct Row {
    int64_t id;
    int64_t line;
    int64_t label;
    Split split;
    auto operator<=>(const Row&) const = default;
  };
  const size_t id = table.column(id_names);
  const size_t label = table.column(label_names);
  const size_t split = table.column(split_names);
  std::vector<Row> rows;
  while (table.next()) {
    Row row{id_below(table, id, nodes, ", one for each row of features.mtx"), table.line(), -1,
            read_split(table, split)};
    if (row.split != Split::None || (!table.text(label).empty() && table.integer(label) != -1)) {
      row.label = id_below(table, label, kMaxClasses, ", the class");
    }
    rows.push_back(row);
  }
  std::ranges::sort(rows);
  if (const auto twin = std::ranges::adjacent_find(rows, {}, &Row::id); twin != rows.end()) {
    table.file().fail(twin[1].line, str("node ", twin->id, " is already in line ", twin->line));
  }
  if (std::ssize(rows) != nodes) {
    table.file().fail(
        0, str("there are ", rows.size(), " nodes, but features.mtx has ", nodes, " rows"));
  }
  std::vector<int64_t> labels;
  std::array<std::vector<int64_t>, 4> members;
  for (const Row& row : rows) {
    labels.push_back(row.label);
    members.at(static_cast<size_t>(row.split)).push_back(row.id);
    dataset.num_classes = std::max(dataset.num_classes, row.label + 1);
  }
  dataset.labels = to_tensor(labels);
  dataset.train = to_tensor(members[static_cast<size_t>(Split::Train)]);
  dataset.validation = to_tensor(members[static_cast<size_t>(Split::Validation)]);
  dataset.test = to_tensor(members[static_cast<size_t>(Split::Test)]);
}

at::Tensor read_features(const fs::path& folder) {
  const fs::path text = folder / "features.mtx";
  const fs::path binary = folder / "features.npy";
  if (fs::exists(text) || !fs::exists(binary)) {
    if (fs::exists(binary))
      TORCH_WARN(binary.string(), " is not used, since features.mtx is there too");
    return read_matrix_market(text);
  }
  at::Tensor features = map_npy(binary);
  TORCH_CHECK(features.dim() == 2, binary.string(), ": the array has shape ", features.sizes(),
              "; expected [nodes, features]");
  return features;
}

}  // namespace

EdgeList read_edge_list(const fs::path& file, const EdgeListOptions& options) {
  const ColumnNames source_names{"source",    "src",        "from",    "fromnodeid", "sourceid",
                                 "srcnodeid", "sourcenode", "srcnode", "srcid",      "fromnode",
                                 "fromid",    "node1",      "id1",     "u"};
  const ColumnNames target_names{
      "target",     "dst",     "to",    "tonodeid", "targetid", "dstnodeid", "destination", "dest",
      "targetnode", "dstnode", "dstid", "tonode",   "toid",     "node2",     "id2",         "v"};
  const ColumnNames weight_names{"weight", "edgeweight", "w"};
  Table table(
      file,
      {.required = {source_names, target_names},
       .is_first_row = starts_with_two_numbers,
       .description = "a header with the columns source and target, or rows of two node ids"},
      options.decimal_mark);
  if (!table.has_header()) check_order_is_known(table, weight_names);
  const size_t source = table.has_header() ? table.column(source_names) : 0;
  const size_t target = table.has_header() ? table.column(target_names) : 1;
  const auto weight = !table.has_header() && table.width() == 3 ? std::optional<size_t>(2)
                                                                : table.find(weight_names);
  const int64_t limit = options.num_nodes.value_or(
      options.compact_ids ? std::numeric_limits<int64_t>::max() : kMaxNodes);
  const char* why = options.num_nodes ? ", the ids of the nodes" : "; compact_ids takes larger ids";
  std::vector<int64_t> sources;
  std::vector<int64_t> targets;
  std::vector<float> weights;
  while (table.next()) {
    sources.push_back(id_below(table, source, limit, why));
    targets.push_back(id_below(table, target, limit, why));
    if (!weight) continue;
    weights.push_back(static_cast<float>(table.number(*weight)));
    if (!std::isfinite(weights.back())) table.reject(*weight, "a number that fits float32");
  }

  EdgeList list;
  list.edge_index = at::stack({to_tensor(sources), to_tensor(targets)});
  if (weight) list.edge_weight = to_tensor(weights);
  if (options.compact_ids) {
    std::tie(list.node_ids, list.edge_index) =
        at::_unique(list.edge_index, /*sorted=*/true, /*return_inverse=*/true);
    list.num_nodes = list.node_ids.numel();
  } else {
    list.num_nodes =
        options.num_nodes.value_or(sources.empty() ? 0 : list.edge_index.max().item<int64_t>() + 1);
  }
  return list;
}

NodeDataset read_node_dataset(const fs::path& folder, DecimalMark decimal_mark) {
  TORCH_CHECK(fs::is_directory(folder), folder.string(),
              ": not a folder; expected one with edges.csv, nodes.csv and features.mtx");
  NodeDataset dataset;
  dataset.features = read_features(folder);
  const int64_t nodes = dataset.features.size(0);
  read_nodes(find_table(folder, "nodes"), nodes, decimal_mark, dataset);
  const EdgeList edges = read_edge_list(find_table(folder, "edges"),
                                        {.num_nodes = nodes, .decimal_mark = decimal_mark});
  dataset.edge_index = edges.edge_index;
  dataset.edge_weight = edges.edge_weight;
  return dataset;
}

}  // namespace hearth::data
