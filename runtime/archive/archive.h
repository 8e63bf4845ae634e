#pragma once

// Saved models. An archive is TorchScript's archive of the source module, with its current state. Beside that, under
// extra/, stand `stillrun.version` and a file `stillrun.NAME` for each option. Packed weights are never stored, since
// they suit one instruction set.

#include <filesystem>
#include <iosfwd>

#include "runtime/graph/graph.h"
#include "stillrun/options.h"

namespace stillrun {

class Engine;

struct Archive {
  ObjectPtr module;
  Options options;  ///< The defaults if `torch.jit.save` wrote it.
};

/// Checks every checksum. Errors call the stream `name`.
Archive read_archive(std::istream& in, const std::string& name);
Archive read_archive(const std::filesystem::path& path);

std::string archive_bytes(const Engine& engine);

/// Replaces the file in one step, once its new contents are on the disk.
void write_archive(const Engine& engine, const std::filesystem::path& path);

}  // namespace stillrun
