#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/kernels/convolution/window_geometry.h"

namespace stillrun::kernels {

/// A box of outputs: a part of one row, whole rows of one image, or whole images.
struct Band {
  int64_t image = 0, y = 0, x = 0;
  int64_t images = 1, rows = 1, columns = 1;

  int64_t pixels() const { return images * rows * columns; }
};

/// Visits the pixels of a band in row-major order.
struct Cursor {
  int64_t image = 0, y = 0, x = 0;

  /// At most to the end of the row.
  void advance(int64_t pixels, const Band& band) {
    x += pixels;
    if (x == band.columns) {
      x = 0;
      if (++y == band.rows) {
        y = 0;
        ++image;
      }
    }
  }
};

/// Lists `count` pixels of one row.
template <class Element>
void point(Element** pointers, int64_t count, Element* band, const PixelStrides& strides, const Cursor& first) {
  Element* pixel = band + strides.offset(first.image, first.y, first.x);
  for (int64_t i = 0; i < count; ++i) {
    pointers[i] = pixel + i * strides.x;
  }
}

/// Where the first tap of the first output of a band is. If that is padding, `offset` leads out of `data`.
struct BandInput {
  const float* data;
  int64_t offset;
};

/// Cuts the outputs into bands whose input stays in the cache, and presents that input channels-last: either where
/// it lies, or staged in scratch together with its padding.
class Bands {
 public:
  Bands(const Geometry& geometry, bool staged, Target target);

  /// Calls `body(band)` so as to cover a range of the output's pixels, which are numbered in row-major order.
  template <class Body>
  void for_each(Range pixels, const Body& body) const {
    while (pixels.begin < pixels.end) {
      const Band band = first_of(pixels);
      body(band);
      pixels.begin += band.pixels();
    }
  }

  /// The padding is zeros, or else the bits that `padding` gives for each image.
  BandInput input(const Band& band, const float* images, float* scratch,
                  c10::function_ref<uint32_t(int64_t)> padding = nullptr) const;

  /// Within a band's input: from one output's window to the next one's, and from one tap to the next.
  const PixelStrides& window_strides() const { return window_strides_; }
  const PixelStrides& tap_strides() const { return tap_strides_; }

  int64_t most_pixels() const { return largest_.pixels(); }

  /// A multiple of a cache line.
  int64_t scratch_floats() const { return scratch_floats_; }

 private:
  /// How one axis is staged. Taps so far apart that a band's windows leave gaps between them get a box each.
  struct Staging {
    int64_t boxes = 1;
    int64_t halo = 0;  ///< The pixels that a box holds for the taps after its first.
  };

  Band first_of(Range pixels) const;

  Geometry geometry_;
  const StagingLoops& loops_;
  Band largest_;
  Staging y_, x_;
  int64_t row_floats_ = 0, box_floats_ = 0, scratch_floats_ = 0;
  PixelStrides window_strides_, tap_strides_;
};

}  // namespace stillrun::kernels
