#include "runtime/archive/archive.h"

#include "ops/tensor/decline.h"
#include "runtime/archive/atomic_file.h"
#include "runtime/archive/packed.h"
#include "runtime/engine/engine.h"
#include "runtime/support/modes.h"
#include "runtime/support/settings.h"
#include "runtime/torchscript/torchscript.h"
#include "runtime/weights/ownership.h"

namespace stillrun {
namespace {

constexpr const char* kTruncated = "it is truncated, or not a TorchScript archive. ";
constexpr const char* kDamaged = "it is damaged, so copy or download it again: ";

std::string extra_file(std::string_view setting) {
  return c10::str("stillrun.", setting);
}

void write_format_1(const Engine& engine, const Write& write) {
  ExtraFiles files{{extra_file("version"), "1"}};
  for (const auto& [setting, text] : settings_of(engine.options())) {
    files[extra_file(setting)] = text;
  }
  engine.with_program([&](const Program& program, const WeightStore& weights) {
    TORCH_CHECK_VALUE(
        program.is_script,
        "stillrun: packed=False writes a TorchScript archive, and this model came from no script. Leave that "
        "option out, and open the file with stillrun.load");
    const std::vector<Weight::Lease> leases = weights.lease_all();
    save_module(program.root, write, files);
  });
}

Archive read_format_1(const std::shared_ptr<Input>& input, Zip& zip) {
  Settings settings = settings_of({});
  for (auto& [setting, text] : settings) {
    if (const std::string record = "extra/" + extra_file(setting); zip.has(record)) {
      text = zip.text(record);
    }
  }
  const ObjectPtr module = load_module(input);
  return {{{Archive::kMain, {import_script(module), with_settings({}, settings)}}}, adopt_storages(module)};
}

/// Runs `read`, and puts any error in terms of the file. `otherwise` is the cause if it is no lack of something.
template <class Read>
auto reading(const Input& input, const char* otherwise, const Read& read) {
  try {
    return read();
  } catch (const std::exception& error) {
    const auto* checked = dynamic_cast<const c10::Error*>(&error);
    const std::string detail = checked ? checked->msg() : error.what();
    TORCH_CHECK_WITH(OutOfMemoryError, !ops::is_out_of_memory(error), "stillrun: cannot load ", input.name(),
                     ": there is not enough memory. ", detail);
    const bool lacks_code = dynamic_cast<const c10::NotImplementedError*>(&error) != nullptr;
    TORCH_CHECK(false, "stillrun: cannot load ", input.name(), ": ", lacks_code ? "" : otherwise, detail);
  }
}

void write_to(c10::function_ref<void(std::string_view)> sink, c10::function_ref<void(const Write&)> writer) {
  // PyTorch ends the process if a write fails while it closes the archive, so it is never told of a failure.
  std::exception_ptr failure;
  const Write write = [&](const void* data, size_t size) {
    try {
      if (!failure) {
        sink({static_cast<const char*>(data), size});
      }
    } catch (...) {
      failure = std::current_exception();
    }
    return size;
  };
  writer(write);
  if (failure) {
    std::rethrow_exception(failure);
  }
}

void write_to(c10::function_ref<void(std::string_view)> sink, const Engine& engine, bool packed) {
  write_to(sink, [&](const Write& write) {
    packed ? write_packed({{Archive::kMain, &engine}}, {}, write) : write_format_1(engine, write);
  });
}

bool needs_format_2(const Engine& engine, const SaveOptions& options) {
  return options.packed || engine.weights().has_rounded_weights() || engine.options().precision != Precision::Float32;
}

}  // namespace

Archive read_programs(const std::shared_ptr<Input>& input, const LoadOptions& options) {
  const OwnModes modes;
  const auto zip = reading(*input, kTruncated, [&] { return std::make_unique<Zip>(input); });
  const std::string version = reading(*input, kDamaged, [&] {
    std::string stated = zip->has(kVersionRecord) ? zip->text(kVersionRecord) : "1";
    for (const std::string& record : zip->records()) {
      if (stated == kPackedVersion ? !is_weight(record) : zip->has_checksum(record)) {
        zip->verify_checksum(record);
      }
    }
    return stated;
  });
  if (version == kPackedVersion) {
    return reading(*input, kDamaged, [&] { return read_packed(*zip, options); });
  }
  TORCH_CHECK(version == "1", "stillrun: cannot load ", input->name(), ": it has format version ", version,
              ", and this release reads versions 1 and 2. Upgrade stillrun");
  return reading(*input, "", [&] { return read_format_1(input, *zip); });
}

Archive read_archive(const std::shared_ptr<Input>& input, const LoadOptions& options) {
  Archive archive = read_programs(input, options);
  TORCH_CHECK(archive.programs.contains(Archive::kMain), "stillrun: cannot load ", input->name(),
              archive.extras.contains("generator")
                  ? ": it holds a generator. Open it with Generator's `load`"
                  : ": there is no main program. It is damaged, or it is an entry of a cache_dir");
  return archive;
}

std::string archive_bytes(const Engine& engine, const SaveOptions& options) {
  std::string bytes;
  write_to([&](std::string_view part) { bytes += part; }, engine, needs_format_2(engine, options));
  return bytes;
}

void write_archive(const Engine& engine, const std::filesystem::path& path, const SaveOptions& options) {
  AtomicFile file(path);
  write_to([&](std::string_view part) { file.write(part); }, engine, needs_format_2(engine, options));
  file.commit();
}

void write_archive(const std::map<std::string, const Engine*>& programs, const std::filesystem::path& path,
                   const Extras& extras) {
  AtomicFile file(path);
  write_to([&](std::string_view part) { file.write(part); },
           [&](const Write& write) { write_packed(programs, extras, write); });
  file.commit();
}

}  // namespace stillrun
