#pragma once

#include <caffe2/serialize/inline_container.h>

#include <map>

#include "runtime/archive/input.h"

namespace stillrun {

/// PyTorch's zip container, read with no trust. PyTorch's own reader never looks at a checksum.
class Zip {
 public:
  explicit Zip(std::shared_ptr<Input> input);

  std::vector<std::string> records() const;
  bool has(const std::string& record) const { return entries_.contains(record); }

  /// PyTorch states 0 when it is told to skip checksums.
  bool has_checksum(const std::string& record) const { return entry(record).checksum != 0; }
  void verify_checksum(const std::string& record);

  std::string text(const std::string& record);

  /// Throws unless the record has that size. It is copied without `maps`, or if another tool compressed or moved it.
  c10::Storage storage(const std::string& record, size_t bytes, bool maps);

  /// Checks the very bytes that `storage` has given, which the file may no longer have.
  void verify_storages() const;

 private:
  struct Entry {
    uint32_t checksum;
    bool is_compressed;
  };

  const Entry& entry(const std::string& record) const;
  void check_sum(const std::string& record, uint32_t sum) const;
  size_t size_of(const std::string& record);

  std::shared_ptr<Input> input_;
  caffe2::serialize::PyTorchStreamReader reader_;
  std::map<std::string, Entry> entries_;
  std::vector<std::pair<std::string, c10::Storage>> storages_;
};

}  // namespace stillrun
