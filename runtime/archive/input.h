#pragma once

#include <c10/core/Storage.h>
#include <caffe2/serialize/read_adapter_interface.h>

#include <filesystem>
#include <memory>
#include <optional>

#include "runtime/support/mapping.h"

namespace stillrun {

/// The bytes of an archive, in a file or in memory.
class Input : public caffe2::serialize::ReadAdapterInterface {
 public:
  /// Errors call it `name`.
  static std::shared_ptr<Input> of_bytes(std::string bytes, std::string name);
  static std::shared_ptr<Input> of_file(const std::filesystem::path& path);

  Input(const Input&) = delete;
  Input& operator=(const Input&) = delete;
  ~Input() override;

  const std::string& name() const { return name_; }
  size_t size() const override { return size_; }

  /// Gives the count of bytes read, which is less at the end or after a fault.
  size_t read(uint64_t offset, void* out, size_t count, const char* what) const override;

  /// A part that lies within the input, in pages that all readers of the file share. Null if the input is no file,
  /// or one whose pages cannot be kept from changing.
  c10::Storage map(uint64_t offset, size_t count);

 private:
  explicit Input(std::string name) : name_(std::move(name)) {}

  std::string name_, bytes_;
  int file_ = -1;
  size_t size_ = 0;
  struct stat status_ {};
  std::optional<std::shared_ptr<Mapping>> mapping_;  // Once it has been tried.
};

}  // namespace stillrun
