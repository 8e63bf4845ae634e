#pragma once

#include <cstddef>
#include <cstdint>

namespace stillrun {

/// The CRC-32 of zip, about as fast as memory can be read. `before` is that of the bytes that precede these.
uint32_t checksum(const void* data, size_t bytes, uint32_t before = 0);

}  // namespace stillrun
