#pragma once

namespace stillrun {

struct SaveOptions {
  /// Format 2 loads in milliseconds. Without this, a model that came from a script is written in format 1, a
  /// TorchScript archive, unless its weights have been rounded. For any other model that is an error.
  bool packed = true;
};

/// These matter only for format 2. A file of format 1 is always copied and checked whole.
struct LoadOptions {
  bool mmap = true;    ///< Processes share the weights, where those can be kept safe from a write to the file.
  bool verify = true;  ///< Checks the weights' checksums too, and so reads them all.
};

}  // namespace stillrun
