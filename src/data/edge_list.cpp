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
const Role kDirection{"direction", {{"type"}, {"direction"}, {"edgetype"}}};

/// Whether a record is the first row of a table without a header. Any row with two numbers counts,
/// so that a bad first row is reported and not passed over as a title. Text needs more evidence.
class IsFirstRow {
 public:
  explicit IsFirstRow(const ColumnChoices& choices)
      : by_position_(chosen_position(choices, "source") && chosen_position(choices, "target")),
        source_(chosen_position(choices, "source").value_or(0)),
        target_(chosen_position(choices, "target").value_or(1)) {}

  bool operator()(const Records& row) const {
    if (numbers_in(row) == 2 || is_attributes(row.field(2))) return true;
    if (!is_id(row.field(source_)) || !is_id(row.field(target_))) return false;
    Records below = row;
    const bool is_last = !below.next_data();
    if (!is_last && below.fields().size() != row.fields().size()) return false;
    if (by_position_) return numbers_in(row) > 0 || is_last || numbers_in(below) < 2;
    return row.fields().size() <= 3 && (recurs(row, source_) || recurs(row, target_));
  }

 private:
  [[nodiscard]] int numbers_in(const Records& row) const {
    return int{plain_number<double>(row.field(source_)).has_value()} +
           int{plain_number<double>(row.field(target_)).has_value()};
  }

  /// And not several fields, read with the wrong delimiter.
  static bool is_id(std::string_view text) {
    return plain_number<double>(text) ||
           (text.find_first_not_of("0123456789.,; \t-") != std::string_view::npos &&
            text.find("{'") == std::string_view::npos);
  }

  /// A node's name comes again, and a header's words do not.
  [[nodiscard]] bool recurs(const Records& row, size_t column) const {
    constexpr int64_t kLinesTried = 1000;
    const std::string_view id = row.field(column);
    if (plain_number<double>(id)) return false;
    if (row.field(source_) == row.field(target_)) return true;
    for (Records below = row; below.next_data() && below.line() < kLinesTried;) {
      if (below.fields().size() == row.fields().size() && below.fields() != row.fields() &&
          (below.field(source_) == id || below.field(target_) == id)) {
        return true;
      }
    }
    return false;
  }

  bool by_position_;
  size_t source_;
  size_t target_;
};

/// SNAP writes "# Undirected graph", and KONECT "% sym", among the comments at the top.
bool says_undirected(TextFile& file) {
  for (Records top(file, kBlanks); top.next() && top.is_comment();) {
    const std::string word = normalized(top.field(top.field(0).size() == 1 ? 1 : 0));
    if (word == "undirected" || (word == "sym" && top.line() == 1)) return true;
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
                        ? says_undirected(file)
                        : options.direction == EdgeDirection::Undirected),
        table_(
            file,
            {.roles = edge_roles(),
             .is_first_row = IsFirstRow(options.columns),
             .description = "a header with the columns source and target, or rows of two node ids"},
            options.columns, options.decimal_mark) {
    claim_columns();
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
    list.node_names = names_.take();
    return list;
  }

 private:
  void warn(const std::string& what) {
    report_.warnings.push_back(table_.file().place() + ": " + what);
  }

  void claim_columns() {
    const bool in_order = !table_.has_header();
    const bool chosen = table_.is_chosen(kSource) && table_.is_chosen(kTarget);
    has_attributes_ = in_order && is_attributes(table_.text(2));
    const auto& above = table_.above();
    if (in_order && above && above->fields().size() == table_.width() &&
        !above->fields().back().empty()) {
      check_row_above(*above, chosen);
      if (above->delimiter() != kBlanks) table_.adopt_header();
    }
    source_ = table_.require(kSource, in_order ? std::optional<size_t>(0) : std::nullopt);
    target_ = table_.require(kTarget, in_order ? std::optional<size_t>(1) : std::nullopt);
    if (in_order && !chosen && table_.width() > 3) {
      table_.ask_for_columns(
          str("the row has ", table_.width(), " fields, and no header says which is which"),
          "source=1,target=2,weight=3");
    }
    if (has_attributes_) {
      weight_ = table_.claim({"attributes", {}}, 2);
    } else {
      const bool is_third = in_order && !table_.has_header() && table_.width() == 3;
      weight_ = table_.claim(kWeight, is_third ? std::optional<size_t>(2) : std::nullopt);
    }
    if (in_order && !chosen && table_.width() == 3 && !has_attributes_ && table_.counts_rows(0)) {
      warn(
          "the first column only counts the rows, as pandas' index does, but is read as the "
          "source; if it is an index, use --columns source=2,target=3");
    }
    claim_direction();
    table_.expect_names_first(true);
    text_ids_ = nodes_ != nullptr || options_.text_ids ||
                (!options_.num_nodes && holds_text(table_, {source_, target_}));
    table_.expect_names_first(text_ids_ && std::min(source_, target_) == 0);
  }

  /// Above numbers, two words are a title or a header. Anything else may be an edge.
  void check_row_above(const Records& above, bool chosen) {
    if (chosen) return;
    if (plain_number<double>(above.field(0)) && !options_.text_ids && nodes_ == nullptr)
      above.fail(
          str("expected two node ids, as numbers like those below; with --text-ids and --columns "
              "source=1,target=2 any ids do"));
    const bool in_blanks = above.delimiter() == kBlanks;
    if (table_.width() == 3 && !in_blanks &&
        Header(above.fields()).usual(kWeight) != std::vector<size_t>{2})
      table_.ask_for_columns("these names do not say which column is which",
                             "source=NAME,target=NAME");
    const bool above_numbers = is_number(table_.text(0)) && is_number(table_.text(1));
    if (!above_numbers ||
        (!in_blanks && (is_number(above.field(0)) || is_number(above.field(1))))) {
      table_.ask_for_columns(
          "nothing shows whether this line is a header or an edge",
          "source=NAME,target=NAME for a header, or source=1,target=2 for an edge");
    }
    warn(str("line ", above.line(), " is taken as a header, with ", excerpt(above.field(0)),
             " as the source and ", excerpt(above.field(1)),
             " as the target; --columns says otherwise"));
  }

  /// Gephi's "Type". A column of that name can also hold something else.
  void claim_direction() {
    if (options_.direction != EdgeDirection::Auto) return;
    direction_ = table_.claim(kDirection);
    if (!direction_ || table_.is_chosen(kDirection)) return;
    const auto is_other = [&](const Records& row) {
      return !normalized(row.field(*direction_)).ends_with("directed");
    };
    if (table_.all_rows(is_other, /*limit=*/1000)) table_.release(*std::exchange(direction_, {}));
  }

  bool is_undirected() {
    if (!direction_ || table_.text(*direction_).empty()) return undirected_;
    const std::string word = normalized(table_.text(*direction_));
    if (word != "directed" && word != "undirected" && word != "mutual")
      table_.reject(*direction_, "Directed or Undirected; --directed or --undirected overrides it");
    return word != "directed";
  }

  int64_t id(size_t column) {
    if (nodes_ != nullptr) {
      const auto node = nodes_->find(table_.text(column));
      if (!node) table_.reject(column, "an id of the nodes file, but it names no node there");
      return *node;
    }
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

  /// From NetworkX's {'weight': 0.5, 'color': 'red'}. The other keys are ignored columns.
  std::optional<double> weight_attribute() {
    const std::string_view text = table_.text(2);
    if (!is_attributes(text) || !text.ends_with('}'))
      table_.reject(2, "attributes such as {'weight': 1.5}");
    const auto choice = options_.columns.find("weight");
    const std::string wanted = choice == options_.columns.end() ? "weight" : choice->second;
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
  Table table_;
  size_t source_ = 0;
  size_t target_ = 0;
  std::optional<size_t> weight_;
  std::optional<size_t> direction_;
  bool has_attributes_ = false;
  bool text_ids_ = false;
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
    EdgeList list = MatrixMarket::begins(file) ? read_adjacency(file, options)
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
