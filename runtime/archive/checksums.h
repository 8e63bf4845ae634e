#pragma once

#include <iosfwd>

namespace stillrun {

/// Throws unless each record of the zip archive has the CRC-32 that its directory states. PyTorch's reader never looks.
void verify_checksums(std::istream& archive);

}  // namespace stillrun
