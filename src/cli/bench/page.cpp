// One HTML page with no scripts and no links.
#include <fmt/format.h>
#include <hearth/device/report.hpp>

#include <span>

#include "cli/bench/results.hpp"

namespace hearth::cli {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>hearth bench</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
.wide, pre { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: .3rem .8rem; text-align: right; border-bottom: 1px solid #8884; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
h2 { margin-bottom: .3rem; }
p { margin: .2rem 0; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(17rem, 1fr)); gap: 1rem; }
figure { margin: .5rem 0; }
figcaption { font-weight: 600; }
text { font-size: 11px; fill: currentColor; }
line { stroke: #8884; }
path { fill: none; stroke: #d9601a; stroke-width: 1.3; stroke-linejoin: round; stroke-linecap: round; }
</style></head><body>
<h1>hearth bench</h1>
)";

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    safe += special ? c10::str("&#", int{c}, ';') : std::string(1, c);
  }
  return safe;
}

/// Round limits around the finite values, and the distance between grid lines.
struct Axis {
  Axis(const std::vector<double>& values, bool from_zero) {
    for (const double value : values) {
      if (std::isfinite(value))
        std::tie(low, high) = std::pair(std::min(low, value), std::max(high, value));
    }
    if (low > high) low = high = 0;
    if (from_zero) low = 0;
    const double rough = std::max({high - low, std::abs(high) / 100, 1e-30}) / 4;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick = power * (rough > 5 * power ? 10 : (rough > 2 * power ? 5 : 2));
    low = std::floor(low / tick) * tick;
    lines = static_cast<int>(std::floor((high - low) / tick)) + 1;
    high = low + lines * tick;
  }

  double low = INFINITY;
  double high = -INFINITY;
  double tick = 1;
  int lines = 1;
};

/// A long run keeps the lowest and the highest value of each column, so no spike is lost.
void write_plot(std::string& out, const char* title, const std::vector<double>& values,
                bool from_zero) {
  constexpr double kLeft = 52;
  constexpr size_t kColumns = 300;
  const Axis axis(values, from_zero);
  const auto y = [&](double value) {
    return 170 - 160 * (value - axis.low) / (axis.high - axis.low);
  };
  out += fmt::format("<figure><figcaption>{}</figcaption>", title);
  out +=
      fmt::format(R"(<svg viewBox="0 0 360 192" role="img" aria-label="{} at each step">)", title);
  for (int i = 0; i <= axis.lines; ++i) {
    const double value = std::round(axis.low / axis.tick + i) * axis.tick;
    out += fmt::format(R"(<line x1="52" x2="352" y1="{0:.4g}" y2="{0:.4g}"/>)", y(value));
    out += fmt::format(R"(<text x="47" text-anchor="end" y="{:.4g}">{:.4g}</text>)", y(value) + 4,
                       value);
  }
  out += R"(<text x="52" y="186">1</text>)";
  out += fmt::format(R"(<text x="352" y="186" text-anchor="end">step {}</text>)", values.size());
  out += "<path d=\"";
  const size_t columns = std::min(kColumns, values.size());
  bool drawing = false;
  for (size_t column = 0; column < columns; ++column) {
    const std::span part(&values[column * values.size() / columns],
                         values.data() + (column + 1) * values.size() / columns);
    const bool finite =
        std::ranges::all_of(part, [](double value) { return std::isfinite(value); });
    const double x = kLeft + static_cast<double>(kColumns * column) /
                                 static_cast<double>(std::max<size_t>(columns - 1, 1));
    if (finite) {
      out += fmt::format("{}{:.4g} {:.4g}V{:.4g}", drawing ? 'L' : 'M', x,
                         y(std::ranges::min(part)), y(std::ranges::max(part)));
    }
    drawing = finite;
  }
  out += "\"/></svg></figure>\n";
}

void write_summary(std::string& out, const BenchResults& results) {
  out += "<div class=\"wide\"><table>\n";
  const char* cell = "th";
  for (const auto& row : summary_cells(results)) {
    out += "<tr>";
    for (const std::string& text : row) out += fmt::format("<{0}>{1}</{0}>", cell, escaped(text));
    out += "</tr>\n";
    cell = "td";
  }
  out += "</table></div>\n";
}

}  // namespace

std::string as_html(const BenchResults& results) {
  std::string out = fmt::format("{}<p>Data: {}</p>\n", kHead, escaped(results.data));
  write_summary(out, results);
  if (results.comparison) {
    out += fmt::format("<h2>Against the baseline</h2><pre>{}</pre>\n",
                       escaped(results.comparison->report()));
  }
  for (const WorkloadResult& r : results.workloads) {
    out += fmt::format("<h2>{}</h2>\n", escaped(r.name));
    for (const std::string& line : remarks(r)) out += fmt::format("<p>{}</p>\n", escaped(line));
    std::vector<double> mebibytes = r.peak_bytes;
    for (double& value : mebibytes) value /= 1 << 20;
    out += "<div class=\"plots\">\n";
    write_plot(out, "Step time in ms", r.step_ms.samples, /*from_zero=*/true);
    write_plot(out, "Loss", r.losses, /*from_zero=*/false);
    write_plot(out, "Peak memory in MiB", mebibytes, /*from_zero=*/true);
    out += "</div>\n";
  }
  const std::string report =
      hardware_report(results.hardware.hardware(), results.hardware.settings());
  return out + fmt::format("<h2>Hardware</h2><pre>{}</pre></body></html>\n", escaped(report));
}

}  // namespace hearth::cli
