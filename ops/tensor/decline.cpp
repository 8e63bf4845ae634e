#include "ops/tensor/decline.h"

#include <c10/util/Exception.h>

namespace stillrun::ops {

void decline_if_refused(c10::function_ref<void()> call) {
  try {
    call();
  } catch (const std::exception& error) {
    if (is_out_of_memory(error)) {
      throw;
    }
    const auto* checked = dynamic_cast<const c10::Error*>(&error);
    throw Declined(checked ? checked->msg() : error.what());
  }
}

bool is_out_of_memory(const std::exception& error) {
  // The CPU allocator's error has no class of its own.
  const auto* checked = dynamic_cast<const c10::Error*>(&error);
  return dynamic_cast<const std::bad_alloc*>(&error) || dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
         (checked && checked->msg().find("DefaultCPUAllocator") != std::string::npos);
}

}  // namespace stillrun::ops
