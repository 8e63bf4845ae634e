#pragma once

#include <string_view>

namespace stillrun::testing {

/// Reads a manifest and, after a NUL, a program, as a file of format 2 with right checksums. False if it is refused.
/// Throws if what was read does not print as text that reads back.
bool reads_as_archive(std::string_view input);

}  // namespace stillrun::testing
