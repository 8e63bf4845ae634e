#include "runtime/torchscript/origin.h"

#include <algorithm>
#include <sstream>

namespace stillrun {
namespace {

/// Appends the places that a range stands for, the innermost first.
void add_places(const torch::jit::SourceRange& given, std::vector<std::string>& places) {
  const torch::jit::SourceRange range = given.findSourceRangeThatGenerated().value_or(given);  // If it was loaded.
  if (!range.source()) {
    return;
  }
  torch::jit::Source& source = *range.source();
  if (source.filename().value_or("<string>") == "<string>") {
    // Where format 1 holds an export, each line ends with its origin, as a comment.
    const std::string line = source.get_line(source.lineno_for_offset(range.start())).str();
    if (const size_t comment = line.find("  # "); comment != std::string::npos) {
      places.push_back(line.substr(comment + 4, line.find('\n') - comment - 4));
    }
  } else if (range.start() == 0 && range.end() == source.size()) {
    // A trace has Python's stack for its text, with a line "file(line): function" for each frame.
    std::istringstream frames(source.text_str().str());
    for (std::string frame; std::getline(frames, frame);) {
      if (const size_t close = frame.rfind("): "), open = frame.rfind('(', close);
          open < close && close < frame.size()) {
        places.push_back(frame.substr(0, close).replace(open, 1, ":"));
      }
    }
  } else {
    const auto [file, line, column] = range.file_line_col().value();
    places.push_back(c10::str(file, ":", line));
  }
}

bool is_inside_pytorch(const std::string& place) {
  return std::ranges::any_of(std::array{"/torch/nn/", "/torch/functional.py", "/torch/jit/", "/torch/ao/", "/torch/_"},
                             [&](const char* part) { return place.find(part) != std::string::npos; });
}

}  // namespace

std::string find_origin(const torch::jit::SourceRange& range, const torch::jit::InlinedCallStackPtr& callers) {
  std::vector<std::string> places;
  add_places(range, places);
  const auto entries = callers ? callers->vec() : std::vector<torch::jit::InlinedCallStackEntry>();
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    add_places(std::get<torch::jit::SourceRange>(*entry), places);
  }
  const auto own = std::ranges::find_if_not(places, is_inside_pytorch);
  return own != places.end() ? *own : places.empty() ? "" : places.front();
}

}  // namespace stillrun
