// The operators whose results' shapes follow from their inputs' shapes. When one has no kernel of ours, or its rule
// declines, ATen runs it within the plan. ATen's tags do not tell which these are, since composite operators have none.

#include "ops/aten/overloads.h"
#include "ops/lowering/registry.h"

namespace stillrun::ops {
namespace {

// clang-format off
constexpr std::string_view kNames[] = {
    "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "_cdist_forward", "_convolution", "_convolution_mode", "_fft_c2c",
    "_fft_c2r", "_fft_r2c", "_int_mm", "_log_softmax", "_safe_softmax", "_softmax",
    "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d", "_weight_norm", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", "addbmm", "addmm", "addmv", "addr",
    "affine_grid_generator", "all", "amax", "amin", "aminmax", "any", "argsort", "avg_pool1d", "avg_pool2d",
    "avg_pool3d", "baddbmm", "bilinear", "bmm", "bucketize", "cat", "cdist", "channel_shuffle", "col2im",
    "column_stack", "complex", "constant_pad_nd", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "convolution", "cosine_similarity", "count_nonzero", "cross", "cummax", "cummin", "cumprod",
    "diag_embed", "diagonal_scatter", "diff", "dist", "dot", "dstack", "einsum", "embedding", "fft_fft", "fft_fft2",
    "fft_fftn", "fft_fftshift", "fft_ifft", "fft_ifft2", "fft_ifftn", "fft_ifftshift", "fft_irfft", "fft_irfft2",
    "fft_irfftn", "fft_rfft", "fft_rfft2", "fft_rfftn", "flip", "fliplr", "flipud", "gather", "glu", "grid_sampler",
    "grid_sampler_2d", "grid_sampler_3d", "group_norm", "gru_cell", "histc", "hstack", "im2col", "index", "index_add",
    "index_copy", "index_fill", "index_put", "index_reduce", "index_select", "inner", "isclose", "isfinite", "isin",
    "istft", "kron", "kthvalue", "layer_norm", "linalg_cross", "linalg_det", "linalg_matrix_norm", "linalg_norm",
    "linalg_vecdot", "linalg_vector_norm", "linear", "log_softmax", "logcumsumexp", "logsumexp", "lstm_cell",
    "masked_scatter", "matmul", "max", "max_pool1d", "max_pool1d_with_indices", "max_pool2d", "max_pool2d_with_indices",
    "max_pool3d", "max_pool3d_with_indices", "max_unpool2d", "max_unpool3d", "median", "min", "mm", "mode", "mv",
    "nanmean", "nanmedian", "nansum", "native_group_norm", "native_layer_norm", "norm", "one_hot", "outer", "pad",
    "pairwise_distance", "pixel_shuffle", "pixel_unshuffle", "polar", "prelu", "prod", "reflection_pad1d",
    "reflection_pad2d", "reflection_pad3d", "repeat", "repeat_interleave", "replication_pad1d", "replication_pad2d",
    "replication_pad3d", "rms_norm", "rnn_relu_cell", "rnn_tanh_cell", "roll", "rot90", "rsub", "scatter",
    "scatter_add", "scatter_reduce",
    "searchsorted", "select_scatter", "slice_scatter", "softmax", "softshrink", "sort", "stack",
    "std", "std_mean", "stft", "take", "take_along_dim", "tensordot", "tile", "topk", "trace", "tril", "triu",
    "upsample_bicubic2d", "upsample_bilinear2d", "upsample_linear1d", "upsample_nearest1d", "upsample_nearest2d",
    "upsample_nearest3d", "upsample_trilinear3d", "var", "var_mean", "vstack",
};
// clang-format on

}  // namespace

void add_static_shape_rules(Registry& registry) {
  for (const std::string_view name : kNames) {
    registry.add_static_shapes(name);
  }
  for (const std::string& name : pointwise_aten_operators()) {
    registry.add_static_shapes(name);
  }
}

}  // namespace stillrun::ops
