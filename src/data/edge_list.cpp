#include "data/edge_list.hpp"

#include <cmath>

#include "data/edges.hpp"
#include "data/matrix_market.hpp"
#include "data/reading.hpp"

namespace hearth::data {
namespace detail {
namespace {

using c10::str;

const Role kSource{"source",
                   {{"source", "src", "from"},
                    {"fromnodeid", "sourceid", "srcnodeid", "sourcenode", "srcnode", "srcid",
                     "fromnode", "fromid"},
                    {"node1", "id1"},
                    {"u"}},
                   true};
const Role kTarget{
    "target",
    {{"target", "dst", "to", "destination", "dest"},
     {"tonodeid", "targetid", "dstnodeid", "targetnode", "dstnode", "dstid", "tonode", "toid"},
     {"node2", "id2"},
     {"v"}},
    true};
const Role kWeight{"weight", {{"weight", "weights", "edgeweight", "edgeweights"}, {"w"}}};
const Role kDirection{"direction", {}};  // Its values tell, and not its name.

constexpr int64_t kRowsTried = 1000;

/// The source and the target of a table without a header.
std::array<size_t, 2> id_positions(const ColumnChoices& choices) {
  return {chosen_position(choices, "source").value_or(0),
          chosen_position(choices, "target").value_or(1)};
}

int64_t numeric_ids(const Records& row, const std::array<size_t, 2>& ids) {
  return std::ranges::count_if(
      ids, [&](size_t i) { return plain_number<double>(row.field(i)).has_value(); });
}

/// Any row with two numbers starts a table, so that a bad first row is reported and not passed over
/// as a title. Only where there is none, or ids are text anyway, does a row of text.
TableShape edge_shape(const ColumnChoices& choices, bool text_ids) {
  const auto ids = id_positions(choices);
  const auto of_numbers = [ids](const Records& row) {
    return numeric_ids(row, ids) == 2 && !(row.field(0).empty() && counts_columns(row, 1));
  };
  const auto has_ids = [ids](const Records& row) {
    return std::ranges::none_of(ids, [&](size_t i) {
      return row.field(i).empty() || row.field(i).find("{'") != std::string_view::npos;
    });
  };
  const auto of_text = [has_ids](Records row) {
    return has_ids(row) && !row.field(0).empty() && (!row.next_data() || has_ids(row));
  };
  return {edge_roles(),
          {text_ids ? RowTest() : of_numbers, of_text},
          "a header with the columns source and target, or rows of two node ids"};
}

/// Whether a comment at the top begins with the word, as SNAP's and KONECT's do.
bool declares(TextFile& file, std::string_view word) {
  for (Records top(file, kBlanks); top.next() && top.is_comment();) {
    if (normalized(top.field(top.field(0).size() == 1 ? 1 : 0)) == word) return true;
  }
  return false;
}

class EdgeTable {
 public:
  EdgeTable(TextFile& file, const EdgeListOptions& options, const Names* nodes, ReadReport& report)
      : options_(options),
        report_(report),
        nodes_(nodes),
        undirected_(options.direction == EdgeDirection::Auto
                        ? declares(file, "undirected") || declares(file, "sym")
                        : options.direction == EdgeDirection::Undirected),
        text_ids_(nodes != nullptr || options.text_ids),
        table_(file, edge_shape(options.columns, text_ids_), options.columns,
               options.decimal_mark) {
    if (table_.has_header()) {
      source_ = table_.require(kSource);
      target_ = table_.require(kTarget);
      weight_ = table_.claim(kWeight);
    } else {
      find_header();
      claim_by_place();
    }
    claim_direction();
    table_.expect_names_first(true);
    text_ids_ = text_ids_ || (!options.num_nodes && holds_text(table_, {source_, target_}));
    table_.expect_names_first(text_ids_ && std::min(source_, target_) == 0);
    if (declares(file, "bip"))
      warn(
          "the graph is bipartite, but a source and a target with the same id are read as one "
          "node");
  }

  EdgeList read() {
    Edges edges;
    while (table_.next()) {
      const int64_t source = id(source_);
      const int64_t target = id(target_);
      edges.add(source, target, weight(), is_undirected());
    }
    if (edges.is_partly_weighted()) warn("some edges have no weight, and get 1");
    table_.account(report_);
    EdgeList list = edges.finish(weight_ && !has_attributes_, options_.compact_ids && !text_ids_);
    if (has_attributes_ && !weight_key().empty() && table_.is_chosen(kWeight) &&
        !list.edge_weight.defined())
      table_.file().fail(0, "no edge has the attribute " + excerpt(weight_key()));
    list.node_names = names_.take();
    return list;
  }

 private:
  void warn(const std::string& what) {
    report_.warnings.push_back(table_.file().place() + ": " + what);
  }

  [[nodiscard]] bool has_chosen_ids() const {
    return table_.is_chosen(kSource) && table_.is_chosen(kTarget);
  }

  /// For a header in other words than the usual ones. What could be an edge is never dropped.
  void find_header() {
    constexpr int64_t kMostTitles = 2;
    const auto ids = id_positions(options_.columns);
    int64_t alike = 0;
    for (const Records& above : table_.all_above()) {
      if (above.fields().size() != table_.width() || above.fields().back().empty()) continue;
      const bool is_label = above.field(0).empty() || above.field(0).ends_with(':');
      if ((numeric_ids(above, ids) > 0 && !is_label) || ++alike > kMostTitles) {
        above.fail(str("expected two node ids that are numbers, like those of line ",
                       table_.row().line(), kTextIdsAdvice,
                       ", and a # in front makes a title a comment"));
      }
    }
    if (numeric_ids(table_.row(), ids) < 2) {
      if (!first_row_is_edge(ids)) table_.promote_first_row();
    } else if (const auto& above = table_.above();
               alike > 0 && above && above->fields().size() == table_.width()) {
      if (above->delimiter() != kBlanks) table_.adopt_header();
      if (has_chosen_ids()) return;
      warn(str("line ", above->line(), " is taken as a header, with ", excerpt(above->field(0)),
               " as the source and ", excerpt(above->field(1)),
               " as the target; --columns says otherwise"));
    }
  }

  /// A header has no numbers, and its words do not come again as ids.
  [[nodiscard]] bool first_row_is_edge(const std::array<size_t, 2>& ids) const {
    const Records& first = table_.row();
    const std::array names{first.field(ids[0]), first.field(ids[1])};
    if (std::ranges::any_of(first.fields(), is_number) ||
        std::ranges::any_of(first.fields(), is_attributes) || names[0] == names[1])
      return true;
    if (nodes_ != nullptr) return nodes_->find(names[0]) || nodes_->find(names[1]);
    bool above_numbers = !has_digit(names[0]) && !has_digit(names[1]);
    const auto lacks_them = [&](const Records& row) {
      if (row.fields() == first.fields()) return true;
      above_numbers = above_numbers && numeric_ids(row, ids) == 2;
      return std::ranges::count(names, row.field(ids[0])) +
                 std::ranges::count(names, row.field(ids[1])) ==
             0;
    };
    if (!table_.all_rows(lacks_them, kRowsTried)) return true;
    if (!has_chosen_ids()) {
      table_.ask_for_columns(
          "nothing shows whether this line is a header or an edge",
          "source=NAME,target=NAME for a header, or source=1,target=2 for an edge");
    }
    return !above_numbers;
  }

  void claim_by_place() {
    has_attributes_ = is_attributes(table_.text(2));
    source_ = table_.require(kSource, 0);
    target_ = table_.require(kTarget, 1);
    const bool is_third = !table_.has_header() && table_.width() == 3;
    weight_ = has_attributes_
                  ? table_.claim({"attributes", {}}, 2)
                  : table_.claim(kWeight, is_third ? std::optional<size_t>(2) : std::nullopt);
    if (has_chosen_ids()) return;
    if (table_.width() > 3 || (table_.width() == 3 && !weight_)) {
      table_.ask_for_columns(table_.has_header()
                                 ? "these names do not say which column is which"
                                 : str("the row has ", table_.width(),
                                       " fields, and no header says which is "
                                       "which; ids with blanks need quotes or another delimiter"),
                             "source=1,target=2,weight=3");
    }
    if (is_third && !has_attributes_ && table_.counts_rows(0)) {
      warn(
          "the first column only counts the rows, as pandas' index does, but is read as the "
          "source; if it is an index, use --columns source=2,target=3");
    }
  }

  static bool is_direction(const std::string& word) {
    return word == "directed" || word == "undirected";
  }

  /// Such as Gephi's "Type".
  void claim_direction() {
    if (options_.direction != EdgeDirection::Auto) return;
    std::optional<size_t> found;
    const auto lacks_one = [&](const Records& row) {
      for (size_t i = 0; i < table_.width() && !found; ++i) {
        if (table_.is_free(i) && is_direction(normalized(row.field(i)))) found = i;
      }
      return !found;
    };
    table_.all_rows(lacks_one, kRowsTried);
    direction_ = table_.claim(kDirection, found);
  }

  bool is_undirected() {
    if (!direction_ || table_.text(*direction_).empty()) return undirected_;
    const std::string word = normalized(table_.text(*direction_));
    if (!is_direction(word) && word != "mutual")
      table_.reject(*direction_, "Directed or Undirected; --directed or --undirected overrides it");
    return word != "directed";
  }

  int64_t id(size_t column) {
    if (nodes_ != nullptr) return nodes_->node_in(table_, column);
    if (text_ids_) {
      const int64_t node = names_.add(table_, column);
      if (node >= options_.num_nodes.value_or(kMaxNodes))
        table_.fail(str("there are more than the limit of ", node, " nodes"));
      return node;
    }
    const std::string_view advice = is_spreadsheet_error(table_.text(column)) ? "" : kTextIdsAdvice;
    const int64_t limit = options_.compact_ids ? INT64_MAX : kMaxNodes;
    if (options_.num_nodes && *options_.num_nodes <= limit)
      return id_below(table_, column, *options_.num_nodes, ", the ids of the nodes", advice);
    return id_below(table_, column, limit,
                    "; compact_ids (--compact-ids) takes larger ids, and text_ids (--text-ids) any",
                    advice);
  }

  std::optional<float> weight() {
    if (!weight_) return std::nullopt;
    const auto value = has_attributes_ ? weight_attribute() : table_.number(*weight_);
    if (!value) return std::nullopt;
    if (!std::isfinite(static_cast<float>(*value)))
      table_.reject(*weight_, "a number that fits float32");
    return static_cast<float>(*value);
  }

  [[nodiscard]] std::string weight_key() const {
    return table_.is_chosen(kWeight) ? options_.columns.at("weight") : "weight";
  }

  /// From NetworkX's {'weight': 0.5, 'color': 'red'}. The other keys are ignored columns.
  std::optional<double> weight_attribute() {
    const std::string_view text = table_.text(2);
    if (!is_attributes(text) || !text.ends_with('}'))
      table_.reject(2, "attributes such as {'weight': 1.5}");
    const std::string wanted = weight_key();
    constexpr std::string_view kAfterKey = "': ";
    std::optional<double> weight;
    for (size_t end = 0; (end = text.find(kAfterKey, end + 1)) != std::string_view::npos;) {
      const size_t start = text.rfind('\'', end - 1) + 1;
      const std::string key(text.substr(start, end - start));
      if (key != wanted) {
        constexpr size_t kMostKeys = 1000;
        if (report_.ignored_columns.size() < kMostKeys) add_once(report_.ignored_columns, key);
        continue;
      }
      std::string_view value = text.substr(end + kAfterKey.size());
      if (value.starts_with("np.")) value.remove_prefix(value.find('(') + 1);  // np.float64(0.5)
      weight = plain_number<double>(value.substr(0, value.find_first_of(",})")));
      if (!weight) table_.reject(2, "a number as the " + wanted);
    }
    return weight;
  }

  const EdgeListOptions& options_;
  ReadReport& report_;
  const Names* nodes_;
  bool undirected_;
  bool text_ids_;
  Table table_;
  size_t source_ = 0;
  size_t target_ = 0;
  std::optional<size_t> weight_;
  std::optional<size_t> direction_;
  bool has_attributes_ = false;
  Names names_;
};

/// The entry in row i and column j is an edge from node i - 1 to node j - 1.
EdgeList read_adjacency(TextFile& file, const EdgeListOptions& options) {
  MatrixMarket matrix(file);
  if (matrix.rows != matrix.columns || options.num_nodes.value_or(matrix.rows) < matrix.rows) {
    file.fail(0, str("the matrix is ", matrix.rows, " by ", matrix.columns,
                     "; expected a row and a column for each node",
                     options.num_nodes ? str(", of which there are ", *options.num_nodes) : ""));
  }
  const bool undirected = options.direction == EdgeDirection::Auto
                              ? matrix.mirror > 0
                              : options.direction == EdgeDirection::Undirected;
  Edges edges;
  while (const auto entry = matrix.next()) {
    if (!matrix.sparse && entry->value == 0) continue;
    const auto value = static_cast<float>(entry->value);
    if (!std::isfinite(value)) file.fail(0, "a value overflows float32");
    edges.add(entry->row, entry->column, matrix.pattern ? std::nullopt : std::optional(value),
              undirected);
    if (matrix.mirror < 0) edges.add(entry->column, entry->row, -value, /*undirected=*/false);
  }
  EdgeList list = edges.finish(!matrix.pattern, options.compact_ids);
  if (!options.compact_ids) list.num_nodes = matrix.rows;
  return list;
}

}  // namespace

const std::vector<Role>& edge_roles() {
  static const std::vector<Role> all{kSource, kTarget, kWeight, kDirection};
  return all;
}

EdgeList read_edges(const std::filesystem::path& path, const EdgeListOptions& options,
                    const Names* nodes, ReadReport& report) {
  return within_memory(path, [&] {
    TextFile file(path, options.encoding);
    EdgeList list = extension_of(path) == "mtx" || MatrixMarket::begins(file)
                        ? read_adjacency(file, options)
                        : EdgeTable(file, options, nodes, report).read();
    if (options.num_nodes && !options.compact_ids) list.num_nodes = *options.num_nodes;
    return list;
  });
}

}  // namespace detail

EdgeList read_edge_list(const std::filesystem::path& file, const EdgeListOptions& options) {
  detail::check_roles(options.columns, detail::edge_roles());
  ReadReport report;
  EdgeList list = detail::read_edges(file, options, nullptr, report);
  list.report = std::move(report);
  return list;
}

}  // namespace hearth::data
