#include "runtime/plan/arena_layout.h"

#include <gtest/gtest.h>

#include <random>

#include "runtime/exec/arena.h"

namespace stillrun {
namespace {

TEST(ArenaLayout, ReusesTheBytesOfDeadBlocks) {
  const std::vector<Lifetime> chain{{1000, 0, 1}, {1000, 1, 2}, {1000, 2, 3}, {1000, 3, 4}};
  EXPECT_EQ(pack(chain).offsets, (std::vector<size_t>{0, 1024, 0, 1024}));
  EXPECT_EQ(pack(chain).bytes, 2048U);
  EXPECT_EQ(live_bytes(chain), 2048U);
}

TEST(ArenaLayout, EmptyBlocksTakeNothing) {
  EXPECT_EQ(pack({}).bytes, 0U);
  EXPECT_EQ(pack(std::vector<Lifetime>{{0, 0, 5}, {4, 0, 5}}).bytes, kAlignment);
}

TEST(ArenaLayout, RandomLayoutsPassTheVerifier) {
  std::mt19937 random(7);  // NOLINT(cert-msc51-cpp,cert-msc32-c,bugprone-random-generator-seed)
  for (int round = 0; round < 200; ++round) {
    std::vector<Lifetime> blocks(random() % 60);
    for (Lifetime& block : blocks) {
      const auto first = static_cast<uint32_t>(random() % 40);
      block = {random() % 5000, first, first + static_cast<uint32_t>(random() % 10)};
    }
    const ArenaLayout layout = pack(blocks);
    EXPECT_NO_THROW(verify(blocks, layout));
    EXPECT_GE(layout.bytes, live_bytes(blocks));
  }
}

TEST(ArenaLayout, TheVerifierCatchesEachFault) {
  const std::vector<Lifetime> blocks{{100, 0, 1}, {100, 1, 2}};
  EXPECT_NO_THROW(verify(blocks, {{0, 128}, 256}));
  EXPECT_THROW(verify(blocks, {{0, 64}, 256}), c10::Error);
  EXPECT_THROW(verify(blocks, {{0, 132}, 256}), c10::Error);
  EXPECT_THROW(verify(blocks, {{0, 128}, 192}), c10::Error);
}

TEST(ArenaLayout, RefusesToExceedTheLimit) {
  EXPECT_THROW(pack(std::vector<Lifetime>{{kMaxArenaBytes, 0, 0}, {1, 0, 0}}), c10::Error);
}

TEST(Arena, IsAlignedAndOnlyGrows) {
  Arena arena;
  const std::byte* large = arena.realize({{}, 4096});
  EXPECT_EQ(reinterpret_cast<uintptr_t>(large) % kAlignment, 0U);
  EXPECT_EQ(arena.realize({{}, 64}), large);
  EXPECT_EQ(arena.capacity(), 4096U);
}

TEST(Arena, DebugModePoisonsDeadBlocksAndCatchesAWritePastTheEnd) {
  const std::vector<Lifetime> blocks{{8 + kAlignment, 0, 1}};
  const ArenaLayout layout = pack(blocks);
  Arena arena;
  std::byte* memory = arena.realize(layout);
  open_blocks(memory, blocks, layout, 0);
  memory[7] = std::byte{1};
  close_blocks(memory, blocks, layout, 0);
  EXPECT_EQ(memory[7], std::byte{1});
  close_blocks(memory, blocks, layout, 1);
  EXPECT_EQ(memory[7], std::byte{0xFF});

  open_blocks(memory, blocks, layout, 0);
  memory[8] = std::byte{1};
  EXPECT_THROW(close_blocks(memory, blocks, layout, 0), c10::Error);
}

}  // namespace
}  // namespace stillrun
