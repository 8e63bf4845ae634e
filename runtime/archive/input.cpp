#include "runtime/archive/input.h"

#include <c10/util/error.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ops/tensor/header.h"

namespace stillrun {

std::shared_ptr<Input> Input::of_bytes(std::string bytes, std::string name) {
  std::shared_ptr<Input> input(new Input(std::move(name)));
  input->size_ = bytes.size();
  input->bytes_ = std::move(bytes);
  return input;
}

std::shared_ptr<Input> Input::of_file(const std::filesystem::path& path) {
  std::shared_ptr<Input> input(new Input("'" + path.string() + "'"));
  input->file_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat& status = input->status_;
  TORCH_CHECK(input->file_ >= 0 && ::fstat(input->file_, &status) == 0, "stillrun: cannot open ", input->name_, ": ",
              c10::utils::str_error(errno));
  TORCH_CHECK(!S_ISDIR(status.st_mode), "stillrun: cannot open ", input->name_, ": it is a directory");
  input->size_ = status.st_size;
  return input;
}

Input::~Input() {
  if (file_ >= 0) {
    ::close(file_);
  }
}

size_t Input::read(uint64_t offset, void* out, size_t count, const char* /*what*/) const {
  auto* const chars = static_cast<char*>(out);
  if (file_ < 0) {
    return offset < size_ ? bytes_.copy(chars, count, offset) : 0;
  }
  size_t done = 0;
  while (done < count) {
    const ssize_t got = ::pread(file_, chars + done, count - done, static_cast<off_t>(offset + done));
    if (got == 0 || (got < 0 && errno != EINTR)) {
      break;
    }
    done += std::max<ssize_t>(got, 0);
  }
  return done;
}

c10::Storage Input::map(uint64_t offset, size_t count) {
  if (!mapping_) {
    mapping_ = file_ < 0 ? nullptr : Mapping::of(file_, status_, name_);
  }
  return *mapping_ ? borrow_storage((*mapping_)->data() + offset, count, *mapping_) : c10::Storage();
}

}  // namespace stillrun
