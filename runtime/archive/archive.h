#pragma once

// Saved models. Both formats are PyTorch's zip container, with the format's number in `extra/stillrun.version`.
//
// Format 1 is TorchScript's archive of a script, with its current state, and a record `extra/stillrun.NAME` for each
// option. packed.h describes format 2.

#include <span>

#include "runtime/archive/input.h"
#include "runtime/program/program.h"
#include "stillrun/files.h"
#include "stillrun/options.h"

namespace stillrun {

class Engine;
class Weight;

/// Texts that a file of format 2 holds beside its programs, each in the record `extra/NAME`.
using Extras = std::map<std::string, std::string>;

struct Archive {
  struct Entry {
    Program program;
    Options options;  ///< The defaults if `torch.jit.save` wrote it.
  };

  /// The name of the program that `load` opens.
  static constexpr const char* kMain = "main";

  const Entry& main() const { return programs.at(kMain); }

  std::map<std::string, Entry> programs;
  std::vector<std::shared_ptr<Weight>> weights;  ///< While these last, an engine takes them with no copy.
  Extras extras;
};

Archive read_archive(const std::shared_ptr<Input>& input, const LoadOptions& options = {});

/// The same for a file that need have no main program.
Archive read_programs(const std::shared_ptr<Input>& input, const LoadOptions& options);

std::string archive_bytes(const Engine& engine, const SaveOptions& options = {});

/// Replaces the file in one step, once its new contents are on the disk.
void write_archive(const Engine& engine, const std::filesystem::path& path, const SaveOptions& options);

/// The same for several programs, in format 2.
void write_archive(const std::map<std::string, const Engine*>& programs, const std::filesystem::path& path,
                   const Extras& extras);

}  // namespace stillrun
