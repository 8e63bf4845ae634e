#pragma once

#include "stillrun/options.h"

namespace stillrun {

/// Whether the verifiers of graphs and of steps run after each pass.
bool verifies_passes(const Options& options);

/// For tests: from now on they do, whatever the options.
void verify_every_pass();

}  // namespace stillrun
