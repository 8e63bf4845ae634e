#include "runtime/archive/draft.h"

#include <c10/util/Exception.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

namespace stillrun {

namespace fs = std::filesystem;

Draft::Draft(const fs::path& path) : path_(path) {
  std::error_code ignored;
  target_ = fs::exists(path, ignored) ? fs::canonical(path) : fs::absolute(path, ignored);  // A link stays a link.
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
    ::fchmod(file_, old.st_mode);  // Some file systems have no permissions to keep.
  }
}

Draft::~Draft() {
  ::close(file_);
  ::unlink(hidden_.c_str());
}

void Draft::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_, bytes.data(), bytes.size());
    check(written >= 0 || errno == EINTR);
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

void Draft::commit() {
  check(::fsync(file_) == 0);
  const std::string self = c10::str("/proc/self/fd/", file_);
  check(::access(hidden_.c_str(), F_OK) == 0 ||
        ::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, hidden_.c_str(), AT_SYMLINK_FOLLOW) == 0);
  check(::rename(hidden_.c_str(), target_.c_str()) == 0);
}

void Draft::check(bool done) const {
  TORCH_CHECK(done, "stillrun: cannot write '", path_.string(), "': ", c10::utils::str_error(errno));
}

}  // namespace stillrun
