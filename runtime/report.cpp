#include "stillrun/report.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <iomanip>

namespace stillrun {

std::ostream& operator<<(std::ostream& out, const Report& report) {
  int width = 6;
  for (const Report::Step& step : report.steps) {
    width = std::max(width, static_cast<int>(step.output.size()));
  }
  const auto row = [&](const auto& number, const std::string& kernel, const std::string& output,
                       const std::string& ops) {
    out << std::right << std::setw(4) << number << "  " << std::left << std::setw(13) << kernel << std::setw(width + 2)
        << output << ops << '\n';
  };
  row("step", "kernel", "output", "operators");
  for (size_t i = 0; i < report.steps.size(); ++i) {
    row(i, report.steps[i].kernel, report.steps[i].output, c10::Join(", ", report.steps[i].ops));
  }
  return out << "arena: " << report.arena_bytes << " bytes, live: " << report.live_bytes
             << " bytes, fallback: " << (report.fallback_ops.empty() ? "none" : c10::Join(", ", report.fallback_ops));
}

}  // namespace stillrun
