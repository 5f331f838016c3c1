// One HTML page with no scripts and no links.
#include <hearth/device/report.hpp>

#include <iomanip>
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
void write_plot(std::ostream& out, const char* title, const std::vector<double>& values,
                bool from_zero) {
  constexpr double kLeft = 52;
  constexpr size_t kColumns = 300;
  const Axis axis(values, from_zero);
  const auto y = [&](double value) {
    return 170 - 160 * (value - axis.low) / (axis.high - axis.low);
  };
  out << "<figure><figcaption>" << title
      << R"(</figcaption><svg viewBox="0 0 360 192" role="img" aria-label=")" << title
      << " at each step\">";
  for (int i = 0; i <= axis.lines; ++i) {
    const double value = std::round(axis.low / axis.tick + i) * axis.tick;
    out << R"(<line x1="52" x2="352" y1=")" << y(value) << R"(" y2=")" << y(value)
        << R"("/><text x="47" text-anchor="end" y=")" << y(value) + 4 << "\">" << value
        << "</text>";
  }
  out << R"(<text x="52" y="186">1</text><text x="352" y="186" text-anchor="end">step )"
      << values.size() << "</text><path d=\"";
  const size_t columns = std::min(kColumns, values.size());
  bool drawing = false;
  for (size_t column = 0; column < columns; ++column) {
    const std::span part(&values[column * values.size() / columns],
                         values.data() + (column + 1) * values.size() / columns);
    const bool finite =
        std::ranges::all_of(part, [](double value) { return std::isfinite(value); });
    const double x = kLeft + static_cast<double>(kColumns * column) /
                                 static_cast<double>(std::max<size_t>(columns - 1, 1));
    if (finite)
      out << (drawing ? 'L' : 'M') << x << ' ' << y(std::ranges::min(part)) << 'V'
          << y(std::ranges::max(part));
    drawing = finite;
  }
  out << "\"/></svg></figure>\n";
}

void write_summary(std::ostream& out, const BenchResults& results) {
  out << "<div class=\"wide\"><table>\n";
  const char* cell = "th>";
  for (const auto& row : summary_cells(results)) {
    out << "<tr>";
    for (const std::string& text : row) out << '<' << cell << escaped(text) << "</" << cell;
    out << "</tr>\n";
    cell = "td>";
  }
  out << "</table></div>\n";
}

}  // namespace

std::string as_html(const BenchResults& results) {
  std::ostringstream out;
  out << std::setprecision(4) << kHead << "<p>Data: " << escaped(results.data) << "</p>\n";
  write_summary(out, results);
  if (results.comparison)
    out << "<h2>Against the baseline</h2><pre>" << escaped(results.comparison->report())
        << "</pre>\n";
  for (const WorkloadResult& r : results.workloads) {
    out << "<h2>" << escaped(r.name) << "</h2>\n";
    for (const std::string& line : remarks(r)) out << "<p>" << escaped(line) << "</p>\n";
    std::vector<double> mebibytes = r.peak_bytes;
    for (double& value : mebibytes) value /= 1 << 20;
    out << "<div class=\"plots\">\n";
    write_plot(out, "Step time in ms", r.step_ms.samples, /*from_zero=*/true);
    write_plot(out, "Loss", r.losses, /*from_zero=*/false);
    write_plot(out, "Peak memory in MiB", mebibytes, /*from_zero=*/true);
    out << "</div>\n";
  }
  out << "<h2>Hardware</h2><pre>"
      << escaped(hardware_report(results.hardware.hardware(), results.hardware.settings()))
      << "</pre></body></html>\n";
  return out.str();
}

}  // namespace hearth::cli
