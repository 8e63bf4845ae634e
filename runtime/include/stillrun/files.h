#pragma once

namespace stillrun {

struct SaveOptions {
  /// Writes format 2, which loads in milliseconds, as a model with rounded weights always does. Format 1 is a
  /// TorchScript archive.
  bool packed = false;
};

/// These matter only for format 2. A file of format 1 is always copied and checked whole.
struct LoadOptions {
  bool mmap = true;     ///< Processes share the weights. Nothing may write over the file in place while it is in use.
  bool verify = false;  ///< Checks the weights' checksums too, and so reads them all.
};

}  // namespace stillrun
