#include "ops/kernels/rows/list_rows.h"

#include <algorithm>

#include "ops/kernels/loop_nest.h"

namespace stillrun::kernels {
namespace {

// A key whose score is lowered by less than this is one that its query sees.
constexpr float kLeastSeenScore = -100;

enum State : uint8_t { kDead, kLive, kFollowed };

class ListRowsKernel final : public Kernel {
 public:
  explicit ListRowsKernel(const ListRows& work) : work_(work) {
    for (const ListRows::Picked& picked : work.picked) {
      picks_.emplace_back(picked.sizes, std::array{picked.text.strides.data(), picked.place.strides.data()});
    }
  }

  std::string_view name() const override { return "live_rows"; }
  size_t scratch_bytes() const override { return (work_.texts + 2) * work_.length; }

  void run(const Operands& operands) const override {
    const int64_t texts = work_.texts, length = work_.length;
    auto* const states = reinterpret_cast<uint8_t*>(operands.scratch);
    std::fill_n(states, texts * length, kDead);
    plant(operands, states);
    for (int64_t text = 0; text < texts && !work_.masks.empty(); ++text) {
      follow(operands, text, states + text * length, states + texts * length);
    }
    auto* const list = static_cast<int32_t*>(operands.outputs[0]);
    int32_t count = 0;
    for (int32_t row = 0; row < texts * length; ++row) {
      if (states[work_.is_transposed ? row % texts * length + row / texts : row] != kDead) {
        list[++count] = row;
      }
    }
    list[0] = count;
  }

 private:
  void plant(const Operands& operands, uint8_t* states) const {
    const int64_t texts = work_.texts, length = work_.length;
    for (const ListRows::Flagged& flagged : work_.flagged) {
      const auto* flags = static_cast<const uint8_t*>(operands.inputs[flagged.input]);
      std::transform(flags, flags + texts * length, states, states, std::bit_or<uint8_t>());
    }
    for (const ListRows::Fixed& fixed : work_.fixed) {
      for (int64_t text = 0; text < texts; ++text) {
        std::fill_n(states + text * length + fixed.first, fixed.count, kLive);
      }
    }
    for (size_t i = 0; i < picks_.size(); ++i) {
      for (int64_t index = 0; index < picks_[i].iterations(); ++index) {
        const int64_t text = coordinate(operands, work_.picked[i].text, picks_[i].offset(index, 0), texts);
        const int64_t place = coordinate(operands, work_.picked[i].place, picks_[i].offset(index, 1), length);
        if (text >= 0 && text < texts && place >= 0 && place < length) {
          states[text * length + place] = kLive;
        }
      }
    }
  }

  static int64_t coordinate(const Operands& operands, const ListRows::Picked::Coordinate& of, int64_t offset,
                            int64_t size) {
    const void* data = of.input ? operands.inputs[*of.input] : nullptr;
    const int64_t value = !of.input      ? offset
                          : of.is_narrow ? static_cast<const int32_t*>(data)[offset]
                                         : static_cast<const int64_t*>(data)[offset];
    return value < 0 ? value + size : value;
  }

  /// Makes live all that the live tokens of a text attend to, until there are no more. `spare` has room for two rows.
  void follow(const Operands& operands, int64_t text, uint8_t* states, uint8_t* spare) const {
    const int64_t length = work_.length;
    uint8_t* const reached = spare + length;
    for (int64_t found = 1; found > 0 && std::find(states, states + length, kDead) != states + length;) {
      std::fill_n(reached, length, 0);
      for (int64_t query = 0; query < length; ++query) {
        if (states[query] == kLive) {
          states[query] = kFollowed;
          for (const ListRows::Mask& mask : work_.masks) {
            for (int64_t head = 0; head < mask.heads; ++head) {
              reach(operands, mask, {text, head, query}, reached, spare);
            }
          }
        }
      }
      found = 0;
      for (int64_t key = 0; key < length; ++key) {
        if (reached[key] != 0 && states[key] == kDead) {
          states[key] = kLive;
          ++found;
        }
      }
    }
  }

  /// Marks the keys that have weight for one query. If it sees none, that is all of them.
  void reach(const Operands& operands, const ListRows::Mask& mask, std::array<int64_t, 3> at, uint8_t* reached,
             uint8_t* shown) const {
    const int64_t keys = mask.causal ? at[2] + 1 : work_.length;
    const auto row = [&](const Dims& strides) { return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]; };
    const auto for_each_key = [&](int64_t stride, auto body) {
      for (int64_t key = 0; stride == 1 && key < keys; ++key) {
        body(key, key);
      }
      for (int64_t key = 0; stride != 1 && key < keys; ++key) {
        body(key, key * stride);
      }
    };
    constexpr uint8_t kWeighs = 1, kSeen = 2;
    std::fill_n(shown, keys, kWeighs | kSeen);
    if (mask.added) {
      const float* added = static_cast<const float*>(operands.inputs[*mask.added]) + row(mask.added_strides);
      for_each_key(mask.added_strides[3], [=](int64_t key, int64_t i) {
        shown[key] = (added[i] <= kHidingScore ? 0 : kWeighs) | (added[i] >= kLeastSeenScore ? kSeen : 0);
      });
    }
    if (mask.flags) {
      const uint8_t* flags = static_cast<const uint8_t*>(operands.inputs[*mask.flags]) + row(mask.flag_strides);
      const uint8_t filled = mask.hiding.fill <= kHidingScore ? 0 : kWeighs;
      for_each_key(mask.flag_strides[3], [=, when = mask.hiding.when](int64_t key, int64_t i) {
        shown[key] = (flags[i] != 0) == when ? filled : shown[key];
      });
    }
    uint8_t all = 0;
    for (int64_t key = 0; key < keys; ++key) {
      all |= shown[key];
      reached[key] |= shown[key];
    }
    if ((all & kSeen) == 0) {
      std::fill_n(reached, keys, kWeighs);
    }
  }

  ListRows work_;
  std::vector<LoopNest> picks_;
};

}  // namespace

KernelPtr make_kernel(const ListRows& work, Target /*target*/) {
  return std::make_unique<ListRowsKernel>(work);
}

}  // namespace stillrun::kernels
