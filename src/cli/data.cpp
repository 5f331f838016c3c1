#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <iostream>

#include "cli/commands.hpp"

namespace hearth::cli {
namespace {

using Json = nlohmann::ordered_json;

Json number(std::optional<double> value) { return value ? Json(*value) : Json(); }
Json moment(std::optional<int64_t> time) { return time ? Json(data::format_time(*time)) : Json(); }

std::string one_line(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string for_people(const Json& value) {
  constexpr size_t kShown = 8;
  if (value.is_null()) return "-";
  if (value.is_string()) return value;
  if (!value.is_array() || value.size() <= kShown) return one_line(value);
  return c10::str(one_line(Json(value.begin(), value.begin() + kShown)), " and ",
                  value.size() - kShown, " more");
}

struct Summary {
  Json figures;
  data::ReadReport report;
};

Summary summarize_bars(const DataArguments& a) {
  const data::MarketSummary s = data::summarize_market_data(a.path, a.market);
  const bool whole = s.volume < 0x1p63 && s.volume == std::floor(s.volume);
  Json volume = whole ? Json(static_cast<int64_t>(s.volume)) : Json(s.volume);
  if (!a.json && s.bars > 0 && s.missing_volumes == s.bars) volume = "missing";
  return {{{"bars", s.bars},
           {"trades", s.trades},
           {"skipped_rows", s.skipped_rows},
           {"duplicate_bars", s.duplicate_bars},
           {"series", s.series},
           {"symbols", s.symbols},
           {"first_time", moment(s.first_time)},
           {"last_time", moment(s.last_time)},
           {"first_close", number(s.first_close)},
           {"last_close", number(s.last_close)},
           {"mean_close", number(s.mean_close)},
           {"close_stddev", number(s.close_stddev)},
           {"low", number(s.low)},
           {"high", number(s.high)},
           {"volume", volume},
           {"missing_volumes", s.missing_volumes}},
          s.report};
}

/// Of an `EdgeList` or a `NodeDataset`.
template <class Graph>
Json figures_of(const Graph& graph, int64_t nodes) {
  const bool weighted = graph.edge_weight.defined();
  return {
      {"nodes", nodes},
      {"edges", graph.edge_index.size(1)},
      {"weighted", weighted},
      {"total_weight", weighted ? Json(graph.edge_weight.sum().template item<double>()) : Json()},
      {"text_ids", !graph.node_names.empty()}};
}

Summary summarize_edges(const DataArguments& a) {
  const data::EdgeList list = data::read_edge_list(a.path, {.compact_ids = a.compact_ids,
                                                            .decimal_mark = a.market.decimal_mark,
                                                            .columns = a.market.columns,
                                                            .encoding = a.market.encoding,
                                                            .direction = a.graph.direction,
                                                            .text_ids = a.graph.text_ids});
  return {figures_of(list, list.num_nodes), list.report};
}

Summary summarize_graph(const DataArguments& a) {
  const data::NodeDataset graph =
      data::read_node_dataset(a.path, {.decimal_mark = a.market.decimal_mark,
                                       .columns = a.market.columns,
                                       .encoding = a.market.encoding,
                                       .direction = a.graph.direction,
                                       .text_ids = a.graph.text_ids});
  Json figures = figures_of(graph, graph.num_nodes());
  figures.update(Json{{"features", graph.features.size(1)},
                      {"classes", graph.num_classes},
                      {"class_names", graph.class_names},
                      {"train", graph.train.numel()},
                      {"validation", graph.validation.numel()},
                      {"test", graph.test.numel()}});
  return {figures, graph.report};
}

}  // namespace

void run_data(const DataArguments& arguments) {
  auto [figures, report] = arguments.kind == DataKind::Bars    ? summarize_bars(arguments)
                           : arguments.kind == DataKind::Edges ? summarize_edges(arguments)
                                                               : summarize_graph(arguments);
  if (arguments.json) {
    std::cerr << report.text();
    figures.update(Json{{"ignored_columns", report.ignored_columns},
                        {"ignored_files", report.ignored_files},
                        {"ignored_rows", report.ignored_rows},
                        {"first_ignored_row", report.first_ignored_row},
                        {"warnings", report.warnings}});
    std::cout << one_line(figures) << '\n';
    return;
  }
  for (const auto& item : figures.items()) {
    std::cout << fmt::format("{:17}{}\n", item.key(), for_people(item.value()));
  }
  std::cout << report.text();
}

}  // namespace hearth::cli
