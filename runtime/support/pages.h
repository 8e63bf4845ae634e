#pragma once

#include <c10/core/Allocator.h>

namespace stillrun {

/// Memory that kernels stream through on every call, aligned to 64. Large blocks lie side by side on huge pages, which
/// spare the TLB and spread evenly over the sets of L2. Each goes back to the system when it is freed.
c10::DataPtr allocate_pages(size_t bytes);

}  // namespace stillrun
