#include "runtime/support/checksum.h"

#include <caffe2/serialize/crc_alt.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace stillrun {
namespace {

#if defined(__x86_64__)

constexpr int kLanes = 16;
constexpr size_t kBlock = kLanes * sizeof(__m128i);

/// The remainder of x^power, with its bits in the CRC's order and where a product without carries wants them.
constexpr int64_t remainder_of(size_t power) {
  constexpr uint32_t kPolynomial = 0xedb88320;
  uint32_t remainder = 0x80000000;
  for (size_t i = 0; i < power; ++i) {
    remainder = remainder >> 1 ^ (remainder % 2 == 1 ? kPolynomial : 0);
  }
  return int64_t{remainder} << 1;
}

constexpr int64_t kFirst = remainder_of(8 * kBlock + 32), kSecond = remainder_of(8 * kBlock - 32);

/// Multiplying by such a remainder moves bits further on in a message, and leaves its checksum as it was. So each block
/// is folded onto the next, until one is left.
[[gnu::target("pclmul")]] uint32_t checksum_of_blocks(const __m128i* data, size_t blocks, uint32_t before) {
  const __m128i factors = _mm_set_epi64x(kSecond, kFirst);
  __m128i lanes[kLanes];  // NOLINT(modernize-avoid-c-arrays): a template would drop the type's attributes.
  for (__m128i& lane : lanes) {
    lane = _mm_loadu_si128(data++);
  }
  lanes[0] ^= _mm_cvtsi32_si128(static_cast<int>(~before));
  while (--blocks > 0) {
#pragma GCC unroll 16
    for (__m128i& lane : lanes) {
      lane = _mm_clmulepi64_si128(lane, factors, 0x00) ^ _mm_clmulepi64_si128(lane, factors, 0x11) ^
             _mm_loadu_si128(data++);
    }
  }
  return crc32_fast(lanes, kBlock, ~uint32_t{0});
}

/// The same on four lanes at once, which keeps up with memory.
[[gnu::target("avx512f,vpclmulqdq")]] uint32_t checksum_of_blocks(const __m512i* data, size_t blocks, uint32_t before) {
  const __m512i factors = _mm512_set4_epi64(kSecond, kFirst, kSecond, kFirst);
  __m512i lanes[kLanes / 4];  // NOLINT(modernize-avoid-c-arrays)
  for (__m512i& lane : lanes) {
    lane = _mm512_loadu_si512(data++);
  }
  lanes[0] ^= _mm512_maskz_set1_epi32(1, static_cast<int>(~before));
  while (--blocks > 0) {
#pragma GCC unroll 4
    for (__m512i& lane : lanes) {
      lane = _mm512_clmulepi64_epi128(lane, factors, 0x00) ^ _mm512_clmulepi64_epi128(lane, factors, 0x11) ^
             _mm512_loadu_si512(data++);
    }
  }
  return crc32_fast(lanes, kBlock, ~uint32_t{0});
}

#endif

}  // namespace

uint32_t checksum(const void* data, size_t bytes, uint32_t before) {
  size_t done = 0;
#if defined(__x86_64__)
  if (bytes >= kBlock && __builtin_cpu_supports("pclmul")) {
    before = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")
                 ? checksum_of_blocks(static_cast<const __m512i*>(data), bytes / kBlock, before)
                 : checksum_of_blocks(static_cast<const __m128i*>(data), bytes / kBlock, before);
    done = bytes / kBlock * kBlock;
  }
#endif
  return crc32_fast(static_cast<const std::byte*>(data) + done, bytes - done, before);
}

}  // namespace stillrun
