#include "runtime/support/mapping.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <future>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

namespace stillrun {
namespace {

/// It is sent to our thread alone, and would do nothing to any other.
constexpr int kSignal = SIGURG;

/// Writable, since ATen has no tensor that is not. A write would reach no file and no other process.
constexpr int kAccess = PROT_READ | PROT_WRITE;

bool is_local(int file) {
  constexpr int64_t kZfs = 0x2fc12fc1, kXfs = 0x58465342, kErofs = 0xe0f5e1e2;
  constexpr std::array<int64_t, 9> kLocal{EXT4_SUPER_MAGIC,
                                          BTRFS_SUPER_MAGIC,
                                          F2FS_SUPER_MAGIC,
                                          TMPFS_MAGIC,
                                          OVERLAYFS_SUPER_MAGIC,
                                          SQUASHFS_MAGIC,
                                          kZfs,
                                          kXfs,
                                          kErofs};
  struct statfs system {};
  return ::fstatfs(file, &system) == 0 && std::ranges::count(kLocal, system.f_type) > 0;
}

bool read_whole(int file, std::byte* to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got = ::pread(file, to + done, bytes - done, static_cast<off_t>(done));
    if (got <= 0) {
      return false;
    }
    done += got;
  }
  return true;
}

}  // namespace

/// The mappings of the process, and the thread that answers for their leases.
class Leaseholder {
 public:
  static Leaseholder& of_process() {
    static Leaseholder& holder = *new Leaseholder;  // Its thread runs while the process exits.
    return holder;
  }

  bool add(Mapping& mapping, int file) {
    const std::scoped_lock lock(mutex_);
    if (!lease(mapping, file)) {
      return false;
    }
    void* start = ::mmap(nullptr, mapping.size(), kAccess, MAP_PRIVATE | MAP_NORESERVE, file, 0);
    if (start != MAP_FAILED) {
      mapping.data_ = static_cast<std::byte*>(start);
      mappings_.insert(&mapping);
    }
    return start != MAP_FAILED;
  }

  void remove(Mapping& mapping) {
    const std::scoped_lock lock(mutex_);
    mappings_.erase(&mapping);
    ::close(mapping.lease_);
  }

  void check_not_lost(const std::byte* address) {
    const std::scoped_lock lock(mutex_);
    for (const Mapping* mapping : mappings_) {
      TORCH_CHECK(!mapping->is_lost_ || address < mapping->data_ || address >= mapping->data_ + mapping->size(),
                  "stillrun: ", mapping->name_,
                  " was written over before this process could copy its weights. Load the model again");
    }
  }

 private:
  Leaseholder() {
    pthread_atfork([] { of_process().mutex_.lock(); }, [] { of_process().mutex_.unlock(); },
                   [] { of_process().start_in_child(); });
  }

  bool lease(Mapping& mapping, int file) {
    listener_ = listener_ != 0 ? listener_ : start_listener();
    return listener_ != 0 && mapping.take_lease(file, listener_);
  }

  /// Gives the thread's number, or 0 if there can be no other thread.
  pid_t start_listener() {
    std::promise<pid_t> started;
    std::future<pid_t> number = started.get_future();
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      std::thread([this, started = std::move(started)]() mutable {
        started.set_value(static_cast<pid_t>(::syscall(SYS_gettid)));
        listen();
      }).detach();
    } catch (const std::system_error&) {
      number = {};
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return number.valid() ? number.get() : 0;
  }

  [[noreturn]] void listen() {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, kSignal);
    for (;;) {
      sigwaitinfo(&wanted, nullptr);
      const std::scoped_lock lock(mutex_);
      for (Mapping* mapping : mappings_) {
        if (mapping->lease_ >= 0 && ::fcntl(mapping->lease_, F_GETLEASE) != F_RDLCK) {
          mapping->detach(mapping->lease_);
          ::close(std::exchange(mapping->lease_, -1));
        }
      }
    }
  }

  /// A child shares its parent's leases, which hold until both have closed them, but would hear nothing of them.
  void start_in_child() {
    listener_ = 0;
    for (Mapping* mapping : mappings_) {
      if (const int inherited = std::exchange(mapping->lease_, -1); inherited >= 0) {
        if (!lease(*mapping, inherited)) {
          mapping->detach(inherited);
        }
        ::close(inherited);
      }
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<Mapping*> mappings_;
  pid_t listener_ = 0;
};

std::shared_ptr<Mapping> Mapping::of(int file, const struct stat& status, std::string name) {
  const std::shared_ptr<Mapping> mapping(new Mapping(status, std::move(name)));
  return is_local(file) && Leaseholder::of_process().add(*mapping, file) ? mapping : nullptr;
}

Mapping::~Mapping() {
  Leaseholder::of_process().remove(*this);
  if (data_ != nullptr) {
    ::munmap(data_, size());
  }
  lost_count_ -= is_lost_ ? 1 : 0;
}

void Mapping::check_not_lost(const void* address) {
  Leaseholder::of_process().check_not_lost(static_cast<const std::byte*>(address));
}

bool Mapping::is_unchanged(int file) const {
  struct stat now {};
  return ::fstat(file, &now) == 0 && now.st_size == status_.st_size && now.st_mtim.tv_sec == status_.st_mtim.tv_sec &&
         now.st_mtim.tv_nsec == status_.st_mtim.tv_nsec;
}

bool Mapping::take_lease(int file, pid_t listener) {
  lease_ = ::open(c10::str("/proc/self/fd/", file).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const f_owner_ex owner{F_OWNER_TID, listener};
  if (::fcntl(lease_, F_SETSIG, kSignal) != 0 || ::fcntl(lease_, F_SETOWN_EX, &owner) != 0 ||
      ::fcntl(lease_, F_SETLEASE, F_RDLCK) != 0 || !is_unchanged(lease_)) {
    ::close(std::exchange(lease_, -1));
  }
  return lease_ >= 0;
}

void Mapping::detach(int file) {
  void* copy = ::mmap(nullptr, size(), kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const bool is_whole =
      copy != MAP_FAILED && read_whole(file, static_cast<std::byte*>(copy), size()) && is_unchanged(file);
  // Calls may be reading the pages meanwhile, and find the same bytes in the old ones and the new.
  if (is_whole && ::mremap(copy, size(), size(), MREMAP_MAYMOVE | MREMAP_FIXED, data_) != MAP_FAILED) {
    return;
  }
  if (copy != MAP_FAILED) {
    ::munmap(copy, size());
  }
  is_lost_ = true;
  ++lost_count_;
  [[maybe_unused]] void* zeros =
      ::mmap(data_, size(), kAccess, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}

}  // namespace stillrun
