#include <ATen/EmptyTensor.h>
#include <c10/util/safe_numerics.h>

#include "runtime/archive/packed.h"
#include "runtime/program/deep_copy.h"
#include "runtime/program/text.h"
#include "runtime/program/tokens.h"
#include "runtime/support/settings.h"
#include "runtime/torchscript/torchscript.h"
#include "runtime/weights/ownership.h"
#include "runtime/weights/sharing.h"

namespace stillrun {
namespace {

/// No number in a manifest is larger, so that none of the sums and products below overflows.
constexpr int64_t kMaxCount = int64_t{1} << 56;

bool has_product_within(c10::IntArrayRef factors, int64_t limit) {
  uint64_t product = 0;
  return !c10::safe_multiplies_u64(factors, &product) && std::cmp_less_equal(product, limit);
}

bool lies_within(const Placement& part, int64_t bytes) {
  const kernels::PanelLayout& layout = part.layout;
  const int64_t room = bytes / static_cast<int64_t>(c10::elementSize(part.dtype)) - part.offset;
  return has_product_within({layout.groups, layout.columns, layout.height, layout.width, layout.inputs}, room) &&
         std::min({layout.groups, layout.columns, layout.height, layout.width, layout.inputs}) > 0 &&
         layout == layout.canonical() && layout.is_dense();
}

class Reader {
 public:
  Reader(Zip& zip, const LoadOptions& options)
      : zip_(zip), options_(options), manifest_(zip.text(kManifestRecord)), tokens_(manifest_) {}

  Archive read() {
    while (tokens_.take("weight")) {
      offer_weight(archive_.weights.emplace_back(read_weight()));
    }
    if (options_.verify) {
      zip_.verify_storages();
    }
    while (tokens_.take("tensor")) {
      tensors_.push_back(read_tensor());
    }
    while (!tokens_.at_end()) {
      tokens_.expect("program");
      const std::string name = tokens_.string();
      check(!archive_.programs.contains(name), "two programs have one name");
      archive_.programs.emplace(name, read_program());
    }
    check(!archive_.programs.empty(), "there is no program");
    for (const std::string& record : zip_.records()) {
      if (record.starts_with(kExtraFolder) && record != kVersionRecord) {
        archive_.extras[record.substr(kExtraFolder.size())] = zip_.text(record);
      }
    }
    return std::move(archive_);
  }

 private:
  void check(bool holds, const char* fault) const {
    if (!holds) {
      tokens_.refuse(fault);
    }
  }

  int64_t read_count() {
    const int64_t count = tokens_.integer();
    check(count >= 0 && count <= kMaxCount, "a number is out of range");
    return count;
  }

  Dims read_counts() {
    Dims counts;
    tokens_.list("(", ")", [&] { counts.push_back(read_count()); });
    return counts;
  }

  kernels::Format read_format() {
    using enum kernels::Format;
    const std::string text = tokens_.string();
    for (const kernels::Format format : {Float32, BFloat16, Float16, Int8, Int4}) {
      if (text == name(format)) {
        return format;
      }
    }
    TORCH_CHECK_NOT_IMPLEMENTED(false, "it has weights in the format '", text,
                                "', which this release does not know. Upgrade stillrun");
  }

  kernels::Encoding read_encoding(kernels::Format format) {
    using kernels::Encoding;
    const Dims numbers = read_counts();
    check(numbers.size() == numbers_of({}).size() && numbers[0] <= static_cast<int64_t>(Encoding::Inputs::OwnQuantized),
          "an encoding has the wrong numbers");
    const auto real = [&](size_t i) { return std::bit_cast<float>(static_cast<uint32_t>(numbers[i])); };
    return {format, static_cast<Encoding::Inputs>(numbers[0]), numbers[1], numbers[2] != 0, real(3), real(4)};
  }

  std::pair<Placement, kernels::Encoding> read_part(int64_t bytes) {
    kernels::Encoding encoding{read_format()};
    const Dims counts = read_counts();
    Placement part;
    check(counts.size() == fields_of(part).size(), "a placement has too few or too many numbers");
    for (size_t i = 0; i < counts.size(); ++i) {
      *fields_of(part)[i] = counts[i];
    }
    if (encoding.format != kernels::Format::Float32) {
      part.dtype = read_dtype();
      encoding = read_encoding(encoding.format);
    }
    check(part.dtype == c10::kFloat || part.exact_encoding() != kernels::Encoding(), "panels hold no floats");
    check(lies_within(part, bytes), "panels lie outside their weight");
    check(is_valid(part.layout, encoding), "panels have an encoding that does not fit them");
    return {part, encoding};
  }

  std::shared_ptr<Weight> read_weight() {
    const size_t number = archive_.weights.size();
    const int64_t bytes = read_count();
    std::set<Placement> parts;
    std::map<Placement, Panels> panels;
    tokens_.list("(", ")", [&] {
      const auto [part, encoding] = read_part(bytes);
      const std::string record = weight_record(number, parts.size());
      check(parts.insert(part).second, "a weight has the same panels twice");
      panels[part] = {encoding, zip_.storage(record, kernels::PanelParts(part.layout, encoding).floats * sizeof(float),
                                             options_.mmap)};
    });
    if (parts.empty()) {
      return std::make_shared<Weight>(zip_.storage(weight_record(number), bytes, options_.mmap));
    }
    check(cover(parts, bytes), "panels leave a part of their weight out");
    return std::make_shared<Weight>(hollow_storage(bytes), std::move(panels));
  }

  c10::ScalarType read_dtype() {
    const std::string name = tokens_.string();
    for (int code = 0; code < static_cast<int>(c10::ScalarType::Undefined); ++code) {
      if (const auto dtype = static_cast<c10::ScalarType>(code); name == c10::toString(dtype) && !isQIntType(dtype)) {
        return dtype;
      }
    }
    tokens_.refuse("expected a dtype");
  }

  at::Tensor read_tensor() {
    const c10::ScalarType dtype = read_dtype();
    const int64_t weight = read_count();
    const int64_t offset = read_count();
    const Dims sizes = read_counts();
    const Dims strides = read_counts();
    check(weight < std::ssize(archive_.weights), "there is no such weight");
    const c10::Storage& storage = archive_.weights[weight]->storage();
    check(sizes.size() == strides.size() && has_product_within(sizes, kMaxCount) &&
              at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset) <= storage.nbytes(),
          "a tensor lies outside its weight");
    return make_header(storage, {dtype, c10::IntArrayRef(sizes), strides}, offset);
  }

  Archive::Entry read_program() {
    const std::string_view form = tokens_.word();
    Settings settings;
    tokens_.list("(", ")", [&] {
      const std::string name = tokens_.string();
      tokens_.expect("=");
      settings[name] = tokens_.string();
    });
    Archive::Entry entry{decode(form, zip_.text(program_record(archive_.programs.size()))),
                         with_settings({}, settings)};
    if (form != "whole_script") {  // That has its weights unpacked, so they are rounded again.
      entry.program.precision = entry.options.precision;
    }
    return entry;
  }

  Program decode(std::string_view form, std::string content) {
    if (form == "text") {
      const std::string record = objects_record(archive_.programs.size());
      return parse_program(
          content, tensors_,
          zip_.has(record) ? load_module(Input::of_bytes(zip_.text(record), "a script")) : ObjectPtr());
    }
    check(form == "script" || form == "whole_script", "expected the form of a program");
    const ObjectPtr module = load_module(Input::of_bytes(std::move(content), "a script"));
    if (form == "whole_script") {
      std::ranges::move(adopt_storages(module), std::back_inserter(archive_.weights));
      return import_script(module);
    }
    DeepCopy with_tensors(
        [&](const at::Tensor& number) { return is_plain(number) ? tensors_.at(number.item<int64_t>()) : number; });
    return import_script(with_tensors(module).toObject());
  }

  Zip& zip_;
  LoadOptions options_;
  std::string manifest_;
  Tokens tokens_;
  std::vector<at::Tensor> tensors_;
  Archive archive_;
};

}  // namespace

Archive read_packed(Zip& zip, const LoadOptions& options) {
  return Reader(zip, options).read();
}

}  // namespace stillrun
