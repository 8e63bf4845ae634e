#include "runtime/archive/atomic_file.h"

#include <c10/util/Exception.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

namespace stillrun {
namespace {

namespace fs = std::filesystem;

/// The file that the path names, which need not exist. So a link stays a link.
fs::path target_of(const fs::path& path) {
  constexpr int kMostLinks = 40;  // As in Linux.
  std::error_code ignored;
  fs::path target = fs::absolute(path, ignored);
  for (int links = 0; fs::is_symlink(target, ignored); ++links) {
    TORCH_CHECK(links < kMostLinks, "stillrun: cannot write '", path.string(), "': ", c10::utils::str_error(ELOOP));
    target = target.parent_path() / fs::read_symlink(target);
  }
  return target;
}

}  // namespace

AtomicFile::AtomicFile(const fs::path& path) : path_(path), target_(target_of(path)) {
  std::error_code ignored;
  TORCH_CHECK(!fs::exists(target_, ignored) || fs::is_regular_file(target_), "stillrun: cannot write '", path.string(),
              "': it is a directory or a device");
  hidden_ = target_.parent_path() / c10::str(".stillrun-", ::getpid(), "-", std::random_device()());

  // A file with no name vanishes if the process is killed. Not every file system has those, and naming one takes /proc.
  constexpr mode_t kMode = 0666;
  if (fs::exists("/proc/self/fd", ignored)) {
    file_ = ::open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kMode);
  }
  if (file_ < 0) {
    file_ = ::open(hidden_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kMode);
  }
  check(file_ >= 0);
  if (struct stat old{}; ::stat(target_.c_str(), &old) == 0) {
    // Only root may give a file away, and some file systems have no owners or permissions to keep.
    [[maybe_unused]] const bool keeps_group =
        ::fchown(file_, old.st_uid, old.st_gid) == 0 || ::fchown(file_, -1, old.st_gid) == 0;
    ::fchmod(file_, old.st_mode);
  }
}

AtomicFile::~AtomicFile() {
  ::close(file_);
  ::unlink(hidden_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void AtomicFile::commit() {
  check(::fsync(file_) == 0);
  const std::string self = c10::str("/proc/self/fd/", file_);
  check(::access(hidden_.c_str(), F_OK) == 0 ||
        ::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, hidden_.c_str(), AT_SYMLINK_FOLLOW) == 0);
  check(::rename(hidden_.c_str(), target_.c_str()) == 0);
  if (const int folder = ::open(target_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); folder >= 0) {
    ::fsync(folder);  // Or a loss of power could bring the old file back.
    ::close(folder);
  }
}

void AtomicFile::check(bool done) const {
  TORCH_CHECK(done, "stillrun: cannot write '", path_.string(), "': ", c10::utils::str_error(errno));
}

}  // namespace stillrun
