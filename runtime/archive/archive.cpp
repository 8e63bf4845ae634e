#include "runtime/archive/archive.h"

#include <c10/util/error.h>

#include <fstream>

#include "ops/decline.h"
#include "runtime/archive/checksums.h"
#include "runtime/archive/draft.h"
#include "runtime/engine.h"
#include "runtime/graph/torchscript.h"
#include "runtime/settings.h"

namespace stillrun {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kVersion = "1";

std::string extra_file(std::string_view setting) {
  return c10::str("stillrun.", setting);
}

ExtraFiles extra_files(const Options& options) {
  ExtraFiles files{{extra_file("version"), std::string(kVersion)}};
  for (const auto& [setting, text] : settings_of(options)) {
    files[extra_file(setting)] = text;
  }
  return files;
}

/// Runs `read`, and puts any error in terms of the file. `otherwise` is the cause if it is no lack of memory.
template <class Read>
auto reading(const std::string& name, const char* otherwise, const Read& read) {
  try {
    return read();
  } catch (const std::exception& error) {
    const auto* checked = dynamic_cast<const c10::Error*>(&error);
    const std::string detail = checked ? checked->msg() : error.what();
    TORCH_CHECK_WITH(OutOfMemoryError, !ops::is_out_of_memory(error), "stillrun: cannot load ", name,
                     ": there is not enough memory. ", detail);
    TORCH_CHECK(false, "stillrun: cannot load ", name, ": ", otherwise, detail);
  }
}

void write_to(Sink sink, const Engine& engine) {
  const ExtraFiles files = extra_files(engine.options());
  engine.with_module([&](const ObjectPtr& module) { save_module(module, sink, files); });
}

}  // namespace

Archive read_archive(std::istream& in, const std::string& name) {
  ExtraFiles files = extra_files({});
  reading(name, "it is truncated, or not a TorchScript archive. ", [&] { read_extra_files(in, files); });
  reading(name, "it is damaged, so copy or download it again: ", [&] { verify_checksums(in); });
  const std::string& version = files.at(extra_file("version"));
  TORCH_CHECK(version == kVersion, "stillrun: cannot load ", name, ": it has format version ", version,
              ", and this release reads version ", kVersion, ". Upgrade stillrun");
  Settings settings = settings_of({});
  for (auto& [setting, text] : settings) {
    text = files.at(extra_file(setting));
  }
  return {reading(name, "", [&] { return load_module(in); }), with_settings({}, settings)};
}

Archive read_archive(const fs::path& path) {
  const std::string name = "'" + path.string() + "'";
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "stillrun: cannot open ", name, ": ", c10::utils::str_error(errno));
  TORCH_CHECK(!fs::is_directory(path), "stillrun: cannot open ", name, ": it is a directory");
  return read_archive(file, name);
}

std::string archive_bytes(const Engine& engine) {
  std::string bytes;
  write_to([&](std::string_view part) { bytes += part; }, engine);
  return bytes;
}

void write_archive(const Engine& engine, const fs::path& path) {
  Draft draft(path);
  write_to([&](std::string_view part) { draft.write(part); }, engine);
  draft.commit();
}

}  // namespace stillrun
