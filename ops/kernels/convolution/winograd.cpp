#include "ops/kernels/convolution/convolution_schedule.h"
#include "ops/kernels/convolution/methods.h"
#include "ops/kernels/convolution/winograd_filters.h"
#include "ops/kernels/formats/panel_reader.h"

// The patches of a batch of tiles are transformed together. Each pair of points is then one product over the
// channels, with a row for each tile, and a last transform turns the products into sums for the epilogue.
//
// A transform mixes all the pixels of a patch, so a NaN, an infinity or the rounding of a huge pixel would spoil its
// whole tile. Such a tile is computed again directly, from the panels of the weights. The transformed ones come as a
// sixth input.
namespace stillrun::kernels {
namespace {

/// The matrices of all the points are walked together. An odd number of lines apart, they spread over a cache's sets.
int64_t spread(int64_t floats) {
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

class WinogradConvolution final : public Kernel {
 public:
  WinogradConvolution(const Convolution& work, const WinogradForm& form, Target target)
      : geometry_(work.window),
        filters_(work),
        reader_(filters_.panels(), work.encoding, target.isa),
        form_(form),
        tile_(loops_for<TileLoops>(target.isa)),
        staging_(loops_for<StagingLoops>(target.isa)),
        finish_(make_finish(work.epilogue, target.isa)),
        addend_(addend_strides(work.epilogue)),
        patch_(form.tile + 2),
        points_(patch_ * patch_),
        tiles_down_(ceil_div(geometry_.out_height, form.tile)),
        tiles_across_(ceil_div(geometry_.out_width, form.tile)),
        grid_(plan_tasks(target)),
        batch_tiles_(even_piece(grid_.most_rows(), most_batch_tiles(target.caches), kTileRows)),
        input_row_(round_up(filters_.inputs, kLineFloats)),
        input_stride_(spread(batch_tiles_ * input_row_)),
        product_stride_(spread(batch_tiles_ * kWinogradColumns)) {}

  std::string_view name() const override { return "winograd"; }

  size_t scratch_bytes() const override { return grid_.tasks() * task_floats() * sizeof(float); }

  std::optional<Packing> packing() const override {
    const auto form = form_.tile == 2 ? Filters::Form::Winograd2 : Filters::Form::Winograd4;
    Packing packing = filters_.packing(form, tile_.lanes, transformed_floats());
    packing.panels = filters_.panels();
    packing.encoding = reader_.packing().encoding;
    return packing;
  }

  /// The order is that of use: [block, point, panel, input channel, column].
  void derive(const float* panels, float* packed) const override {
    const int64_t inputs = filters_.inputs;
    std::vector<float> scratch(reader_.scratch_floats(kPanelColumns, filters_.depth()));
    for (int64_t column = 0; column < filters_.outputs; column += kPanelColumns) {
      const Range block = block_columns(column / kWinogradColumns);
      const PanelView panel = reader_.read(panels, {0, column, kPanelColumns, 0, filters_.depth()}, scratch.data());
      transform_filters(form_, panel.data, inputs * kPanelColumns,
                        packed + (block.begin * points_ + column - block.begin) * inputs, point_floats(block));
    }
  }

  void run(const Operands& operands) const override {
    const EpilogueOperands call(operands);
    grid_.run([&](int task, Range tiles, Range blocks) {
      const Scratch scratch = carve(call.scratch + task * task_floats());
      for (int64_t first = tiles.begin; first < tiles.end; first += batch_tiles_) {
        const int64_t count = lesser(batch_tiles_, tiles.end - first);
        for (int64_t i = 0; i < count; ++i) {
          form_.transform_input(read_patch(call, locate(first + i), scratch), filters_.inputs,
                                scratch.inputs + i * input_row_, input_stride_);
        }
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          multiply(static_cast<const float*>(operands.inputs[EpilogueOperands::kInputs]), count, block_columns(block),
                   scratch);
          for (int64_t i = 0; i < count; ++i) {
            write_tile(call, locate(first + i), scratch.products + i * kWinogradColumns, block_columns(block), scratch);
          }
        }
      }
    });
  }

 private:
  struct Scratch {
    float* inputs;    ///< [point, tile, input channel]
    float* products;  ///< [point, tile, column of the block]
    float* weights;   ///< Widened, for a tile that is computed directly.
    float* patch;
  };

  /// The first output of a tile.
  struct Corner {
    int64_t image, y, x;
  };

  TaskGrid plan_tasks(Target target) const {
    const int64_t tiles = geometry_.images * tiles_down_ * tiles_across_;
    const int64_t blocks = ceil_div(filters_.outputs, kWinogradColumns);
    const int64_t fmas_per_tile = points_ * filters_.inputs * ceil_div(filters_.outputs, tile_.lanes);
    const double cycles = static_cast<double>(tiles) * static_cast<double>(fmas_per_tile) / 2;
    return {task_count(target, tiles * blocks, cycles), tiles, blocks, kWinogradColumns};
  }

  /// A batch's operands should stay in L2. But each reads all the weights, so if those do not fit it is larger.
  int64_t most_batch_tiles(Caches caches) const {
    constexpr int64_t kTiles = 6 * kTileRows;
    const int64_t fitting = caches.l2 / (points_ * (filters_.inputs + kWinogradColumns));
    return 2 * transformed_floats() < caches.l2 ? kTiles : std::clamp(2 * fitting, kTiles, 2 * kTiles);
  }

  int64_t widened_floats() const { return reader_.scratch_floats(kWinogradColumns, filters_.depth()); }
  int64_t task_floats() const {
    return points_ * (input_stride_ + product_stride_ + input_row_) + widened_floats() + kStagingSlack;
  }
  Scratch carve(float* inputs) const {
    float* products = inputs + points_ * input_stride_;
    float* weights = products + points_ * product_stride_;
    return {inputs, products, weights, weights + widened_floats()};
  }

  Range block_columns(int64_t block) const {
    return {block * kWinogradColumns, lesser((block + 1) * kWinogradColumns, filters_.outputs)};
  }
  int64_t point_floats(Range columns) const {
    return round_up(columns.end - columns.begin, kPanelColumns) * filters_.inputs;
  }
  int64_t transformed_floats() const { return points_ * point_floats({0, filters_.outputs}); }

  Corner locate(int64_t tile) const {
    const int64_t row = tile / tiles_across_;
    return {row / tiles_down_, row % tiles_down_ * form_.tile, tile % tiles_across_ * form_.tile};
  }

  /// The pixels under a tile, staged unless whole vectors of them can be read where they lie.
  WinogradPatch read_patch(const EpilogueOperands& call, const Corner& corner, const Scratch& scratch) const {
    const ImageLayout& in = geometry_.in;
    const float* image = call.left + corner.image * geometry_.in_image_stride;
    const int64_t y = first_tap(geometry_.y, corner.y), x = first_tap(geometry_.x, corner.x);
    const bool inside = y >= 0 && x >= 0 && y + patch_ <= in.height && x + patch_ <= in.width;
    if (inside && geometry_.channels_last() && in.channels % tile_.lanes == 0) {
      return {image + y * in.y_stride + x * in.x_stride, in.y_stride, in.x_stride};
    }
    staging_.stage(image, in, {y, x, patch_, patch_}, scratch.patch, patch_ * in.channels, 0);
    return {scratch.patch, patch_ * in.channels, in.channels};
  }

  /// Multiplies at every point, while the weights of the next are fetched.
  void multiply(const float* transformed, int64_t tiles, Range columns, const Scratch& scratch) const {
    const int64_t inputs = filters_.inputs, width = round_up(columns.end - columns.begin, tile_.lanes);
    const float* weights = transformed + columns.begin * points_ * inputs;
    for (int64_t point = 0; point < points_; ++point, weights += point_floats(columns)) {
      multiply_strips(tile_, {scratch.inputs + point * input_stride_, tiles, inputs, input_row_},
                      {weights, kPanelColumns, inputs * kPanelColumns},
                      {scratch.products + point * product_stride_, width, kWinogradColumns},
                      weights + point_floats(columns));
    }
  }

  void write_tile(const EpilogueOperands& call, const Corner& corner, const float* products, Range columns,
                  const Scratch& scratch) const {
    const Geometry& g = geometry_;
    const int64_t addend_offset = addend_.offset(corner.image, corner.y, corner.x) + columns.begin;
    const WinogradTile tile{.products = products,
                            .stride = product_stride_,
                            .channels = columns.end - columns.begin,
                            .rows = lesser(form_.tile, g.out_height - corner.y),
                            .columns = lesser(form_.tile, g.out_width - corner.x),
                            .out = call.out + g.out.offset(corner.image, corner.y, corner.x) + columns.begin,
                            .out_y_stride = g.out.y,
                            .out_x_stride = g.out.x,
                            .addend = {offset_unless_null(call.addend, addend_offset), addend_.y, addend_.x},
                            .finish = &finish_,
                            .scale = offset_unless_null(call.scale, columns.begin),
                            .bias = offset_unless_null(call.bias, columns.begin)};
    if (!form_.write_tile(tile)) {
      convolve_directly(
          tile, read_patch(call, corner, scratch),
          reader_.read(call.right, {0, columns.begin, tile.channels, 0, filters_.depth()}, scratch.weights));
    }
  }

  void convolve_directly(const WinogradTile& tile, const WinogradPatch& patch, PanelView weights) const {
    const Segments segments =
        filters_.segments({.y = patch.y_stride, .x = patch.x_stride}, {.count = 3}, {.count = 3}, filters_.inputs);
    Strip strip{.end = tile.channels,
                .segments = segments.data(),
                .segment_count = static_cast<int64_t>(segments.size()),
                .b = weights.data,
                .b_step = kPanelColumns,
                .panel_stride = weights.stride,
                .finish = tile.finish,
                .scale = tile.scale,
                .bias = tile.bias};
    for (int64_t y = 0; y < tile.rows; ++y) {
      for (int64_t x = 0; x < tile.columns; ++x) {
        strip.a[x] = patch.data + y * patch.y_stride + x * patch.x_stride;
        strip.out[x] = tile.out + y * tile.out_y_stride + x * tile.out_x_stride;
        strip.addend[x] = offset_unless_null(tile.addend.data, y * tile.addend.y_stride + x * tile.addend.x_stride);
      }
      tile_.multiply[tile.columns](strip);
    }
  }

  Geometry geometry_;
  Filters filters_;
  PanelReader reader_;
  const WinogradForm& form_;
  const TileLoops& tile_;
  const StagingLoops& staging_;
  Finish finish_;
  PixelStrides addend_;
  int64_t patch_, points_;
  int64_t tiles_down_, tiles_across_;
  TaskGrid grid_;
  int64_t batch_tiles_;
  int64_t input_row_, input_stride_, product_stride_;
};

}  // namespace

KernelPtr make_winograd_convolution(const Convolution& work, int tile, Target target) {
  const WinogradLoops& loops = loops_for<WinogradLoops>(target.isa);
  return std::make_unique<WinogradConvolution>(work, tile == 2 ? loops.two : loops.four, target);
}

}  // namespace stillrun::kernels
