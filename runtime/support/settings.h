#pragma once

#include <map>
#include <string>

#include "stillrun/options.h"

namespace stillrun {

/// Options by name and as text, the form in which files and Python hand them over.
using Settings = std::map<std::string, std::string>;

const char* name(Precision precision);

Settings settings_of(const Options& options);

/// Throws for a name that is no option, or a value that it cannot take.
Options with_settings(Options options, const Settings& settings);

}  // namespace stillrun
