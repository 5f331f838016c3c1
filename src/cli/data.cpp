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

}  // namespace

void run_data(const DataArguments& arguments) {
  const data::MarketSummary s = data::summarize_market_data(arguments.path, arguments.market);
  const bool whole = s.volume < 0x1p63 && s.volume == std::floor(s.volume);
  const Json result{{"bars", s.bars},
                    {"trades", s.trades},
                    {"skipped_rows", s.skipped_rows},
                    {"symbols", s.symbols},
                    {"first_time", moment(s.first_time)},
                    {"last_time", moment(s.last_time)},
                    {"first_close", number(s.first_close)},
                    {"last_close", number(s.last_close)},
                    {"mean_close", number(s.mean_close)},
                    {"close_stddev", number(s.close_stddev)},
                    {"low", number(s.low)},
                    {"high", number(s.high)},
                    {"volume", whole ? Json(static_cast<int64_t>(s.volume)) : Json(s.volume)}};
  if (arguments.json) {
    std::cout << one_line(result) << '\n';
    return;
  }
  for (const auto& item : result.items()) {
    std::cout << fmt::format("{:14}{}\n", item.key(), for_people(item.value()));
  }
}

}  // namespace hearth::cli
