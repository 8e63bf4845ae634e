#pragma once

// Format 2: any number of programs over one set of weights, which are stored as the kernels read them.
//
// The record `manifest` is text with a line for each weight, then each tensor, then each program. Each counts from 0.
//
//     weight 3072 ()                              its bytes, which `weights/0` holds as they are
//     weight 2359296 ("float32" (0, 1, 768, ...)) the format and the `Placement` of `weights/1.0`, `weights/1.1`, ...
//     weight 2359296 ("int8" (0, ...) "Float" (1, 128, 0, 0, 0))  other formats add the dtype and the `Encoding`
//     tensor "Float" 1 0 (768, 768) (768, 1)      its dtype, weight, offset, sizes and strides
//     program "main" text ("debug" = "False")     the name, form and options of `programs/0`
//
// A program in the form `text` is as runtime/program/text.h has it. If it has attributes that have no text, such as
// sparse tensors, `programs/0.objects` is a TorchScript archive of a module that holds those. A `script` is a
// TorchScript archive, in which each dense tensor is a scalar that holds a tensor's number. A `whole_script` holds its
// own tensors, since its objects have code that reads them as they load, or its code holds weights that must be rounded
// again.

#include <bit>

#include "ops/kernels/formats/encoding.h"
#include "runtime/archive/archive.h"
#include "runtime/archive/zip.h"

namespace stillrun {

constexpr const char* kVersionRecord = "extra/stillrun.version";
constexpr std::string_view kExtraFolder = "extra/";
constexpr std::string_view kPackedVersion = "2";
constexpr const char* kManifestRecord = "manifest";

inline bool is_weight(std::string_view record) {
  return record.starts_with("weights/");
}

inline std::string weight_record(size_t weight, std::optional<size_t> part = std::nullopt) {
  return c10::str("weights/", weight, part ? c10::str(".", *part) : "");
}

inline std::string program_record(size_t program) {
  return c10::str("programs/", program);
}

inline std::string objects_record(size_t program) {
  return program_record(program) + ".objects";
}

/// The numbers of a `Placement`, in the manifest's order.
template <class Part>
auto fields_of(Part& part) {
  auto& at = part.layout;
  return std::array{&part.offset, &at.groups,        &at.columns,  &at.height,   &at.width,
                    &at.inputs,   &at.column_stride, &at.y_stride, &at.x_stride, &at.input_stride};
}

/// Those of an `Encoding` after its format. The ends of the range are the bits of floats.
inline std::array<int64_t, 5> numbers_of(const kernels::Encoding& encoding) {
  return {static_cast<int64_t>(encoding.inputs), encoding.group, encoding.is_smoothed ? 1 : 0,
          std::bit_cast<uint32_t>(encoding.low), std::bit_cast<uint32_t>(encoding.high)};
}

/// Takes all the bytes that it is given, and gives their count.
using Write = std::function<size_t(const void*, size_t)>;

void write_packed(const std::map<std::string, const Engine*>& programs, const Extras& extras, const Write& write);

/// The checksums of all but the weights are the caller's to check.
Archive read_packed(Zip& zip, const LoadOptions& options);

}  // namespace stillrun
