#include "runtime/archive.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <random>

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

bool flush_to_disk(const fs::path& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const auto close = c10::make_scope_exit([&] { ::close(file); });
  return ::fsync(file) == 0;
}

}  // namespace

Archive read_archive(std::istream& in, const std::string& name) {
  ExtraFiles files = extra_files({});
  read_extra_files(in, name, files);
  const std::string& version = files.at(extra_file("version"));
  TORCH_CHECK(version == kVersion, "stillrun: cannot load ", name, ": it has format version ", version,
              ", and this release reads version ", kVersion, ". Upgrade stillrun");
  Settings settings = settings_of({});
  for (auto& [setting, text] : settings) {
    text = files.at(extra_file(setting));
  }
  return {load_module(in, name), with_settings({}, settings)};
}

Archive read_archive(const fs::path& path) {
  const std::string name = "'" + path.string() + "'";
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "stillrun: cannot open ", name, ": ", c10::utils::str_error(errno));
  TORCH_CHECK(!fs::is_directory(path), "stillrun: cannot open ", name, ": it is a directory");
  return read_archive(file, name);
}

void write_archive(const Engine& engine, std::ostream& out) {
  const ExtraFiles files = extra_files(engine.options());
  engine.with_module([&](const ObjectPtr& module) { save_module(module, out, files); });
}

void write_archive(const Engine& engine, const fs::path& path) {
  const auto check = [&](bool done) {
    TORCH_CHECK(done, "stillrun: cannot write '", path.string(), "': ", c10::utils::str_error(errno));
  };
  std::error_code ignored;
  const fs::path target = fs::exists(path, ignored) ? fs::canonical(path) : path;  // A link stays a link.
  TORCH_CHECK(!fs::exists(target, ignored) || fs::is_regular_file(target), "stillrun: cannot write '", path.string(),
              "': it is a directory or a device");
  const fs::path draft = target.parent_path() / c10::str(".stillrun-", ::getpid(), "-", std::random_device()());
  std::ofstream file(draft, std::ios::binary);
  check(file.is_open());
  const auto remove_draft = c10::make_scope_exit([&] { fs::remove(draft, ignored); });
  if (fs::exists(target, ignored)) {
    fs::permissions(draft, fs::status(target).permissions());
  }
  write_archive(engine, file);
  file.close();
  check(!file.fail() && flush_to_disk(draft) && std::rename(draft.c_str(), target.c_str()) == 0);
}

}  // namespace stillrun
