#include <ATen/core/class_type.h>
#include <ATen/ops/scalar_tensor.h>

#include <iomanip>
#include <sstream>

#include "runtime/archive/packed.h"
#include "runtime/engine/engine.h"
#include "runtime/program/deep_copy.h"
#include "runtime/program/text.h"
#include "runtime/support/settings.h"
#include "runtime/torchscript/torchscript.h"
#include "runtime/weights/store.h"

namespace stillrun {
namespace {

bool has_code_to_pickle(const ObjectPtr& root) {
  bool found = false;
  for_each_reachable(root, [&](const c10::IValue& value) {
    found =
        found || (value.isObject() && !value.isCustomClass() && value.toObjectRef().type()->hasMethod("__getstate__"));
  });
  return found;
}

/// TorchScript writes out the constants of a frozen script as they came, whatever has become of our copies.
bool has_rounded_literal(const Program& program, const WeightStore& store) {
  const auto is_rounded = [&](const Value& value) {
    const bool is_dense = value.constant && value.constant->isTensor() && is_plain(value.constant->toTensor());
    const std::shared_ptr<Weight> weight = is_dense ? store.find(value.constant->toTensor().storage()) : nullptr;
    return weight && weight->is_rounded();
  };
  return std::ranges::any_of(program.methods,
                             [&](const Graph& graph) { return std::ranges::any_of(graph.values, is_rounded); });
}

std::string script_bytes(const ObjectPtr& module) {
  std::string bytes;
  const auto append = [&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  };
  save_module(module, append, {});
  return bytes;
}

class Writer {
 public:
  explicit Writer(const Write& write) : zip_(write) { add_record(kVersionRecord, kPackedVersion); }

  void add(const std::string& name, const Program& program, const Options& options, const WeightStore& store) {
    const size_t known = tensors_.size();
    const auto [form, content] = encode(program, store);
    add_record(program_record(program_count_++), content);
    for (const at::Tensor& tensor : std::span(tensors_).subspan(known)) {
      add_tensor(tensor, store);
    }

    program_lines_ << "program " << std::quoted(name) << ' ' << form << " (";
    const char* separator = "";
    for (const auto& [setting, text] : settings_of(options)) {
      program_lines_ << std::exchange(separator, ", ") << std::quoted(setting) << " = " << std::quoted(text);
    }
    program_lines_ << ")\n";
  }

  void finish(const Extras& extras) {
    for (const auto& [name, text] : extras) {
      add_record(c10::str(kExtraFolder, name), text);
    }
    add_record(kManifestRecord, weight_lines_.str() + tensor_lines_.str() + program_lines_.str());
    zip_.writeEndOfFile();
  }

 private:
  void add_record(const std::string& record, std::string_view bytes) {
    zip_.writeRecord(record, bytes.data(), bytes.size());
  }

  void add_record(const std::string& record, const c10::Storage& storage) {
    zip_.writeRecord(record, storage.data(), storage.nbytes());
  }

  /// Gives the form and the content, and appends to `tensors_` those that the content refers to.
  std::pair<const char*, std::string> encode(const Program& program, const WeightStore& store) {
    if (!program.is_script) {
      if (const std::vector<size_t> slots = slots_without_text(program); !slots.empty()) {
        const std::vector<Weight::Lease> leases = store.lease_all();
        add_record(objects_record(program_count_), script_bytes(module_holding(*program.root, slots)));
      }
      return {"text", to_text(program, tensors_)};
    }
    const ObjectPtr& module = program.root;
    if (has_code_to_pickle(module) || has_rounded_literal(program, store)) {
      TORCH_CHECK_VALUE(
          !program.has_own_rounding,
          "stillrun: a script that is frozen or has a __getstate__ is rounded again as it loads, and so would "
          "lose its calibration and keep_float. Compile the module as it was before that");
      const std::vector<Weight::Lease> leases = store.lease_all();
      return {"whole_script", script_bytes(module)};
    }
    DeepCopy with_numbers([&](const at::Tensor& tensor) {
      if (!is_plain(tensor)) {
        return tensor;
      }
      tensors_.push_back(tensor);
      return at::scalar_tensor(std::ssize(tensors_) - 1, c10::kLong);
    });
    return {"script", script_bytes(with_numbers(module).toObject())};
  }

  void add_tensor(const at::Tensor& tensor, const WeightStore& store) {
    const auto [entry, is_new] = weights_.emplace(tensor.storage().unsafeGetStorageImpl(), weights_.size());
    if (is_new) {
      add_weight(entry->second, tensor.storage(), store);
    }
    tensor_lines_ << "tensor " << std::quoted(c10::toString(tensor.scalar_type())) << ' ' << entry->second << ' '
                  << tensor.storage_offset() << " (" << c10::Join(", ", tensor.sizes()) << ") ("
                  << c10::Join(", ", tensor.strides()) << ")\n";
  }

  void add_weight(size_t number, const c10::Storage& storage, const WeightStore& store) {
    const std::shared_ptr<Weight> weight = store.find(storage);
    std::vector<std::string> parts;
    for (const Placement& part : store.panels_of(storage)) {
      const auto [encoding, bytes] = weight->panels(part);
      add_record(weight_record(number, parts.size()), bytes);
      std::vector<int64_t> fields;
      std::ranges::for_each(fields_of(part), [&](const int64_t* field) { fields.push_back(*field); });
      parts.push_back(c10::str(std::quoted(name(encoding.format)), " (", c10::Join(", ", fields), ")"));
      if (encoding.format != kernels::Format::Float32) {
        parts.back() +=
            c10::str(" ", std::quoted(c10::toString(part.dtype)), " (", c10::Join(", ", numbers_of(encoding)), ")");
      }
    }
    if (parts.empty()) {
      const Weight::Lease lease = weight ? weight->lease() : nullptr;
      add_record(weight_record(number), storage);
    }
    weight_lines_ << "weight " << storage.nbytes() << " (" << c10::Join(", ", parts) << ")\n";
  }

  caffe2::serialize::PyTorchStreamWriter zip_;
  std::vector<at::Tensor> tensors_;
  std::unordered_map<const c10::StorageImpl*, size_t> weights_;
  size_t program_count_ = 0;
  std::ostringstream weight_lines_, tensor_lines_, program_lines_;
};

}  // namespace

void write_packed(const std::map<std::string, const Engine*>& programs, const Extras& extras, const Write& write) {
  Writer writer(write);
  for (const auto& entry : programs) {
    entry.second->with_program([&](const Program& program, const WeightStore& store) {
      writer.add(entry.first, program, entry.second->options(), store);
    });
  }
  writer.finish(extras);
}

}  // namespace stillrun
