#include <cmath>

#include "data/edge_list.hpp"
#include "data/matrix_market.hpp"
#include "data/reading.hpp"
#include "data/tensors.hpp"

namespace hearth::data {
namespace detail {
namespace {

namespace fs = std::filesystem;
using c10::str;

constexpr int64_t kMaxClasses = 1 << 20;

const Role kId{"id", {{"id", "nodeid"}, {"node"}}};
const Role kLabel{"label", {{"label", "class"}, {"y"}}, true};
const Role kSplit{"split", {{"split"}, {"set"}}, true};
const Role kFeatureId{"feature-id", kId.names};

enum class Split : uint8_t { None, Train, Validation, Test };

std::optional<Split> split_named(std::string_view text) {
  const std::string name = normalized(text);
  if (name == "train" || name == "training") return Split::Train;
  if (name == "val" || name == "valid" || name == "validation" || name == "dev")
    return Split::Validation;
  if (name == "test" || name == "testing") return Split::Test;
  if ((is_missing(text) || name == "unused") && !is_spreadsheet_error(text)) return Split::None;
  return std::nullopt;
}

TableShape nodes_shape(const ColumnChoices& choices) {
  TableShape shape{.roles = {kId, kLabel, kSplit},
                   .description = "a header with the columns id, label and split"};
  if (const auto split = chosen_position(choices, "split")) {
    shape.first_row_tests.emplace_back([split = *split](const Records& row) {
      return split < row.fields().size() && split_named(row.field(split));
    });
  }
  return shape;
}

/// pandas writes its index without a name.
std::optional<size_t> unnamed_first_column(const Table& table) {
  return table.has_header() && table.header().names()[0].empty() ? std::optional<size_t>(0)
                                                                 : std::nullopt;
}

/// The header or the first row: as many fields as the next record, or one above a number.
bool starts_features(Records row) {
  const size_t width = row.fields().size();
  if (row.next_data() && row.fields().size() != width) return false;
  return width > 1 || plain_number<double>(row.field(0));
}

class FolderReader {
 public:
  FolderReader(fs::path folder, const NodeDatasetOptions& options)
      : folder_(std::move(folder)), options_(options), unused_(entries_of(folder_)) {
    const fs::path nodes = take_file("nodes", {"csv", "tsv", "txt"});
    within_memory(nodes, [&] { read_nodes(nodes); });
    const fs::path features = take_file("features", {"mtx", "npy", "csv", "tsv", "txt"});
    within_memory(features, [&] { read_features(features); });
    TORCH_CHECK(dataset.features.size(0) == dataset.num_nodes(), nodes.string(), ": there are ",
                dataset.num_nodes(), " nodes, but ", features.filename().string(), " has ",
                dataset.features.size(0), " rows");
    const EdgeList edges = read_edges(take_file("edges", {"csv", "tsv", "txt", "mtx"}),
                                      {.num_nodes = dataset.num_nodes(),
                                       .decimal_mark = options.decimal_mark,
                                       .columns = options.columns,
                                       .encoding = options.encoding,
                                       .direction = options.direction},
                                      text_ids_ ? &names_ : nullptr, dataset.report);
    dataset.edge_index = edges.edge_index;
    dataset.edge_weight = edges.edge_weight;
    dataset.node_names = names_.take();
    for (const fs::path& file : unused_)
      dataset.report.ignored_files.push_back(file.filename().string());
  }

  NodeDataset dataset;

 private:
  /// The first of these kinds that is there, compressed or not.
  fs::path take_file(const std::string& stem, const std::vector<std::string>& kinds) {
    for (const std::string& kind : kinds) {
      const auto found = std::ranges::find_if(unused_, [&](const fs::path& file) {
        const std::string name = unpacked_name(file).stem().string();
        return name.size() == stem.size() && normalized(name) == stem && extension_of(file) == kind;
      });
      if (found == unused_.end()) continue;
      fs::path file = *found;
      unused_.erase(found);
      return file;
    }
    TORCH_CHECK(false, folder_.string(), ": the folder has no ", stem, '.',
                c10::Join(", .", kinds));
  }

  int64_t read_label(Table& table, size_t column, Split split, bool is_text) {
    const std::string_view text = table.text(column);
    if (is_missing(text) || plain_number<double>(text) == -1) {
      if (split == Split::None) return -1;
      if (is_text && !text.empty())
        add_once(dataset.report.warnings,
                 str(table.file().place(), ": the label ", excerpt(text), " is taken as a class"));
    }
    if (!is_text) return id_below(table, column, kMaxClasses, ", the class");
    const int64_t label = classes_.add(table, column);
    if (label >= kMaxClasses)
      table.fail(str("there are more than the limit of ", kMaxClasses, " classes"));
    return label;
  }

  void read_nodes(const fs::path& path) {
    TextFile file(path, options_.encoding);
    Table table(file, nodes_shape(options_.columns), options_.columns, options_.decimal_mark);
    if (!table.has_header() && table.above()) table.adopt_header();
    const size_t label = table.require(kLabel);
    const size_t split = table.require(kSplit);
    // Where the user says that no column has the ids, the rows are the nodes in order.
    const auto id =
        table.is_chosen(kId) ? table.claim(kId) : table.require(kId, unnamed_first_column(table));
    table.expect_names_first(true);
    text_ids_ = id && (options_.text_ids || holds_text(table, {*id}));
    const bool text_labels = holds_text(table, {label}, INT64_MAX);
    table.expect_names_first(text_ids_ && id == size_t{0});

    const int64_t nodes = table.row_count();
    if (nodes > kMaxNodes)
      file.fail(0, str("there are more than the limit of ", kMaxNodes, " nodes"));
    std::vector<int64_t> labels(nodes);
    std::vector<std::optional<Split>> splits(nodes);
    const std::string why = str(", one for each row", kTextIdsAdvice, ", in the order of the rows");
    for (int64_t row = 0; table.next(); ++row) {
      const int64_t node = !id         ? row
                           : text_ids_ ? names_.add(table, *id)
                                       : id_below(table, *id, nodes, why, kTextIdsAdvice);
      if (splits.at(node)) fail_for_twin(table, id.value_or(0));
      const auto own = split_named(table.text(split));
      if (!own) table.reject(split, "train, val, test or none");
      splits[node] = own;
      labels[node] = read_label(table, label, *own, text_labels);
    }
    table.account(dataset.report);
    if (text_labels) sort_classes(labels);
    dataset.num_classes = labels.empty() ? 0 : std::ranges::max(labels) + 1;
    dataset.labels = to_tensor(std::move(labels));
    for (const auto& [wanted, members] : {std::pair{Split::Train, &dataset.train},
                                          {Split::Validation, &dataset.validation},
                                          {Split::Test, &dataset.test}}) {
      std::vector<int64_t> found;
      for (int64_t node = 0; node < nodes; ++node) {
        if (splits[node] == wanted) found.push_back(node);
      }
      *members = to_tensor(std::move(found));
    }
  }

  [[noreturn]] static void fail_for_twin(const Table& table, size_t column) {
    int64_t line = 0;
    table.all_rows([&](const Records& row) {
      line = row.line();
      return row.field(column) != table.text(column);
    });
    table.fail(str("node ", table.text(column), " is already in ",
                   line < table.row().line() ? str("line ", line) : "the table"));
  }

  /// So that a class's number does not depend on the order of the rows.
  void sort_classes(std::vector<int64_t>& labels) {
    const std::vector<std::string> as_found = classes_.take();
    std::vector<std::string>& sorted = dataset.class_names = as_found;
    std::ranges::sort(sorted);
    for (int64_t& label : labels) {
      if (label >= 0) label = std::ranges::lower_bound(sorted, as_found[label]) - sorted.begin();
    }
  }

  void read_features(const fs::path& path) {
    if (extension_of(path) == "npy") {
      dataset.features = map_npy(path);
      TORCH_CHECK(dataset.features.dim() == 2, path.string(), ": the array has shape ",
                  dataset.features.sizes(), "; expected [nodes, features]");
      return;
    }
    TextFile file(path, options_.encoding);
    const bool is_matrix = extension_of(path) == "mtx" || MatrixMarket::begins(file);
    dataset.features = is_matrix ? read_matrix(file, at::kFloat) : read_feature_table(file);
  }

  at::Tensor read_feature_table(TextFile& file) {
    Table table(file, {{kFeatureId}, {starts_features}, "a row of numbers for each node"},
                options_.columns, options_.decimal_mark);
    const int64_t nodes = dataset.num_nodes();
    const Records& first = table.row();
    const auto is_word = [](const std::string& field) {
      return !is_number(field) && !is_missing(field);
    };
    table.expect_names_first(text_ids_);
    int64_t rows = table.row_count();
    const bool may_be_header = std::ranges::any_of(first.fields(), is_word) ||
                               counts_columns(first, first.field(0).empty() ? 1 : 0);
    if (may_be_header && rows != nodes) {
      table.promote_first_row();
      rows = table.row_count();
    }
    if (rows != nodes)
      file.fail(
          0, str("the table has ", rows, " rows; expected one for each of the ", nodes, " nodes"));

    const auto id = claim_feature_id(table);
    // Beside text ids, pandas' index is still the node's row.
    const bool by_name =
        id && text_ids_ && (id != unnamed_first_column(table) || holds_ids(table, *id));
    const auto answers = table.header().usual({"", {{"label", "class", "split"}}});
    std::vector<size_t> columns;
    for (size_t i = 0; i < table.width(); ++i) {
      if (i != id && i != unnamed_first_column(table) && std::ranges::count(answers, i) == 0)
        columns.push_back(table.require({"feature", {}}, i));
    }
    at::Tensor features = at::empty({nodes, std::ssize(columns)}, at::kFloat);
    std::vector<bool> seen(nodes);
    for (int64_t row = 0; table.next(); ++row) {
      const int64_t node = id ? node_in(table, *id, by_name) : row;
      if (seen.at(node)) fail_for_twin(table, id.value_or(0));
      seen[node] = true;
      float* value = features.mutable_data_ptr<float>() + node * std::ssize(columns);
      for (const size_t column : columns) {
        *value = static_cast<float>(table.number(column));
        if (!std::isfinite(*value++)) table.reject(column, "a number that fits float32");
      }
    }
    table.account(dataset.report);
    return features;
  }

  /// Whether a column has each node's id once.
  [[nodiscard]] bool holds_ids(const Table& table, size_t column) const {
    std::vector<bool> seen(dataset.num_nodes());
    return table.all_rows([&](const Records& row) {
      const auto node =
          text_ids_ ? names_.find(row.field(column)) : plain_number<int64_t>(row.field(column));
      if (!node || *node < 0 || *node >= std::ssize(seen) || seen[*node]) return false;
      seen[*node] = true;
      return true;
    });
  }

  std::optional<size_t> claim_feature_id(Table& table) {
    if (table.is_chosen(kFeatureId) || !table.header().usual(kFeatureId).empty())
      return table.claim(kFeatureId);
    if (table.width() < 2 || !holds_ids(table, 0))
      return table.claim(kFeatureId, unnamed_first_column(table));
    if (!unnamed_first_column(table)) {
      dataset.report.warnings.push_back(
          str(table.file().place(), ": ", table.name_of(0),
              " has each node's id once, so it is no feature; --columns feature-id= makes it one"));
    }
    return table.claim(kFeatureId, 0);
  }

  int64_t node_in(Table& table, size_t column, bool by_name) const {
    return by_name ? names_.node_in(table, column)
                   : id_below(table, column, dataset.num_nodes(), ", the ids of the nodes");
  }

  fs::path folder_;
  const NodeDatasetOptions& options_;
  std::vector<fs::path> unused_;
  bool text_ids_ = false;
  Names names_;
  Names classes_;
};

}  // namespace
}  // namespace detail

NodeDataset read_node_dataset(const std::filesystem::path& folder,
                              const NodeDatasetOptions& options) {
  std::vector<detail::Role> roles = detail::edge_roles();
  roles.insert(roles.end(), {detail::kId, detail::kLabel, detail::kSplit, detail::kFeatureId});
  detail::check_roles(options.columns, roles);
  TORCH_CHECK(is_directory(folder), folder.string(),
              ": not a folder; expected one with edges.csv, nodes.csv and features.mtx");
  return std::move(detail::FolderReader(folder, options).dataset);
}

NodeDataset read_node_dataset(const std::filesystem::path& folder, DecimalMark decimal_mark) {
  return read_node_dataset(folder, NodeDatasetOptions{.decimal_mark = decimal_mark});
}

}  // namespace hearth::data
