#pragma once

#include <sys/stat.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>

namespace stillrun {

/// The pages of a file, shared with other processes, which keep their contents whatever is done to the file.
///
/// It holds a lease, so Linux makes whoever opens the file for writing wait, and tells a thread of ours. That thread
/// puts a private copy in the place of the pages, and lets go. Linux waits 45 seconds at most. If the process was
/// stopped for longer, or has no memory for the copy, the mapping is *lost*, and reads as zeros.
class Mapping {
 public:
  /// Null if the pages could not be defended: the file is another user's, is open for writing, differs from `status`,
  /// or lies on a file system that other machines may write to. Errors call it `name`.
  static std::shared_ptr<Mapping> of(int file, const struct stat& status, std::string name);

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }

  static bool some_file_is_lost() { return lost_count_.load(std::memory_order_relaxed) > 0; }

  /// Throws if the address lies in a mapping that is lost.
  static void check_not_lost(const void* address);

 private:
  friend class Leaseholder;

  Mapping(const struct stat& status, std::string name) : status_(status), name_(std::move(name)) {}

  size_t size() const { return status_.st_size; }
  bool is_unchanged(int file) const;

  /// Takes a lease on what `file` has open, of which the thread `listener` is to hear.
  bool take_lease(int file, pid_t listener);

  /// Parts the pages from the file, which is open as `file`.
  void detach(int file);

  static inline std::atomic<int> lost_count_ = 0;

  struct stat status_;
  std::string name_;
  std::byte* data_ = nullptr;
  int lease_ = -1;  // Apart from the file that is mapped, which a forked child's pages would keep open.
  bool is_lost_ = false;
};

}  // namespace stillrun
