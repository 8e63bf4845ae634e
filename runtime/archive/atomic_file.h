#pragma once

#include <filesystem>
#include <string_view>

namespace stillrun {

/// The next contents of a file, which replace the old ones in one step or not at all. Each failure throws.
class AtomicFile {
 public:
  explicit AtomicFile(const std::filesystem::path& path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);

  /// Once the contents are on the disk.
  void commit();

 private:
  void check(bool done) const;

  std::filesystem::path path_, target_, hidden_;
  int file_ = -1;
};

}  // namespace stillrun
