// GCC 12 says that `_tile_loadconfig` reads 8 of its 64 bytes, and drops the stores to the rest. llama.cpp then crashes
// on a CPU with AMX, so `make generation` builds it with this file in front of each source.
#if defined(__x86_64__)
#include <immintrin.h>
#define _tile_loadconfig(configuration) asm volatile("ldtilecfg (%0)" : : "r"(configuration) : "memory")
#endif
