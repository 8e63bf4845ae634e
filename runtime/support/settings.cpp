#include "runtime/support/settings.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace stillrun {
namespace {

constexpr std::pair<const char*, size_t Options::*> kLimits[] = {
    {"max_plans", &Options::max_plans},
    {"max_plan_bytes", &Options::max_plan_bytes},
    {"max_idle_arena_bytes", &Options::max_idle_arena_bytes}};

constexpr std::array kPrecisions{"float32", "bfloat16", "int8", "int4"};

Precision precision_named(const std::string& text) {
  const auto* found = std::ranges::find(kPrecisions, text);
  TORCH_CHECK_VALUE(found != kPrecisions.end(), "stillrun: precision must be one of '", c10::Join("', '", kPrecisions),
                    "', not '", text, "'");
  return static_cast<Precision>(found - kPrecisions.begin());
}

/// Whether the setting is `second`, and not `first`.
bool choose(const Settings& settings, const char* name, const char* first, const char* second) {
  const std::string& text = settings.at(name);
  TORCH_CHECK_VALUE(text == first || text == second, "stillrun: ", name, " must be '", first, "' or '", second,
                    "', not '", text, "'");
  return text == second;
}

size_t count(const Settings& settings, const char* name) {
  const std::string& text = settings.at(name);
  size_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  TORCH_CHECK_VALUE(error == std::errc() && end == text.data() + text.size(), "stillrun: ", name,
                    " must be a whole number from 0 to 2^64 - 1, not ", text);
  return value;
}

}  // namespace

const char* name(Precision precision) {
  return kPrecisions.at(static_cast<size_t>(precision));
}

Settings settings_of(const Options& options) {
  Settings settings{{"linear", options.linear == Linear::Auto ? "auto" : "blas"},
                    {"precision", name(options.precision)},
                    {"debug", options.debug ? "True" : "False"},
                    {"winograd", options.winograd ? "True" : "False"}};
  for (const auto& [name, limit] : kLimits) {
    settings[name] = std::to_string(options.*limit);
  }
  return settings;
}

Options with_settings(Options options, const Settings& settings) {
  Settings all = settings_of(options);
  for (const auto& [name, text] : settings) {
    if (!all.contains(name)) {
      std::string names;
      for (const auto& known : all) {
        names += (names.empty() ? "" : ", ") + known.first;
      }
      C10_THROW_ERROR(TypeError, c10::str("stillrun: there is no option '", name, "'. Every model takes ", names));
    }
    all[name] = text;
  }
  options.linear = choose(all, "linear", "auto", "blas") ? Linear::Blas : Linear::Auto;
  options.precision = precision_named(all.at("precision"));
  options.debug = choose(all, "debug", "False", "True");
  options.winograd = choose(all, "winograd", "False", "True");
  for (const auto& [name, limit] : kLimits) {
    options.*limit = count(all, name);
  }
  return options;
}

}  // namespace stillrun
