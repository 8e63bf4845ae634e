#include "stillrun/report.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <span>
#include <sstream>

namespace stillrun {
namespace {

using Row = std::vector<std::string>;

/// Leaves out the columns that only have a heading.
void print_table(std::ostream& out, const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : std::span(rows).subspan(1)) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = row[i].empty() ? widths[i] : std::max({widths[i], row[i].size(), rows[0][i].size()});
    }
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += widths[i] == 0 ? "" : row[i] + std::string(widths[i] + 2 - row[i].size(), ' ');
    }
    out << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

std::string decimal(double value, int width, int places, const char* unit) {
  std::ostringstream text;
  text << std::fixed << std::setw(width) << std::setprecision(places) << value << unit;
  return text.str();
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Report& report) {
  std::vector<Row> rows{{"step", "time", "share", "kernel", "rows", "precision", "output", "operators", "source"}};
  // Elsewhere it would only repeat the dtype of each output.
  const bool is_reduced = std::ranges::any_of(report.steps, [](const Report::Step& step) {
    return step.output.find(" " + step.precision) == std::string::npos && !step.precision.empty();
  });
  for (const Report::Step& step : report.steps) {
    const bool timed = step.microseconds > 0;
    rows.push_back({std::to_string(rows.size() - 1), timed ? decimal(step.microseconds, 10, 2, " us") : "",
                    timed ? decimal(100 * step.share, 5, 1, "%") : "", step.kernel, step.skips_rows ? "live" : "",
                    is_reduced ? step.precision : "", step.output, c10::Join(", ", step.ops),
                    std::filesystem::path(step.source).filename().string()});
  }
  print_table(out, rows);
  for (size_t i = 0; i < report.steps.size(); ++i) {
    if (!report.steps[i].reason.empty()) {
      out << "step " << i << (report.steps[i].kernel == "fallback" ? " falls back: " : " runs in ATen: ")
          << report.steps[i].reason << '\n';
    }
  }
  return out << "arena: " << report.arena_bytes << " bytes, live: " << report.live_bytes
             << " bytes, fallback: " << (report.fallback_ops.empty() ? "none" : c10::Join(", ", report.fallback_ops));
}

}  // namespace stillrun
