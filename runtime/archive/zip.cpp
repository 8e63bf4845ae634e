#include "runtime/archive/zip.h"

#include <ATen/Parallel.h>
#include <c10/core/alignment.h>

#include <cstring>

#include "ops/tensor/header.h"
#include "runtime/support/checksum.h"

namespace stillrun {
namespace {

constexpr const char* kBadDirectory = "its directory is incomplete";

/// The offsets are those of the zip format, whose numbers are little-endian.
template <class Number>
Number field(std::string_view record, size_t offset) {
  TORCH_CHECK(offset + sizeof(Number) <= record.size(), kBadDirectory);
  Number number{};
  std::memcpy(&number, record.data() + offset, sizeof(Number));
  return number;
}

std::string read_directory(const Input& input) {
  constexpr uint64_t kEndBytes = 22;
  constexpr uint64_t kLocatorBytes = 20;  // It precedes the end record, and points to the one with 64-bit fields.
  const uint64_t file_bytes = input.size();
  const auto read = [&](uint64_t offset, uint64_t size) {
    TORCH_CHECK(offset <= file_bytes && size <= file_bytes - offset, kBadDirectory);
    std::string bytes(size, '\0');
    TORCH_CHECK(input.read(offset, bytes.data(), size, "") == size, kBadDirectory);
    return bytes;
  };
  const uint64_t tail_bytes = std::min(file_bytes, kLocatorBytes + kEndBytes + UINT16_MAX);  // with any comment
  const std::string tail = read(file_bytes - tail_bytes, tail_bytes);
  const size_t end = tail.rfind("PK\5\6", tail.size() - kEndBytes);
  TORCH_CHECK(end != std::string::npos, kBadDirectory);
  if (end >= kLocatorBytes && tail.compare(end - kLocatorBytes, 4, "PK\6\7") == 0) {
    const std::string wide = read(field<uint64_t>(tail, end - kLocatorBytes + 8), 56);
    return read(field<uint64_t>(wide, 48), field<uint64_t>(wide, 40));
  }
  return read(field<uint32_t>(tail, end + 16), field<uint32_t>(tail, end + 12));
}

}  // namespace

Zip::Zip(std::shared_ptr<Input> input) : input_(std::move(input)), reader_(input_) {
  constexpr size_t kNameOffset = 46;
  const std::string directory = read_directory(*input_);
  for (std::string_view rest = directory; rest.starts_with("PK\1\2");) {
    const size_t name_bytes = field<uint16_t>(rest, 28);
    const size_t bytes = kNameOffset + name_bytes + field<uint16_t>(rest, 30) + field<uint16_t>(rest, 32);
    TORCH_CHECK(bytes <= rest.size(), kBadDirectory);
    const std::string_view path = rest.substr(kNameOffset, name_bytes);
    if (const std::string record(path.substr(path.find('/') + 1)); !path.ends_with('/') && reader_.hasRecord(record)) {
      entries_[record] = {field<uint32_t>(rest, 16), field<uint16_t>(rest, 10) != 0};
    }
    rest.remove_prefix(bytes);
  }
  TORCH_CHECK(!entries_.empty(), kBadDirectory);  // The end of an archive inside a truncated one points elsewhere.
}

std::vector<std::string> Zip::records() const {
  std::vector<std::string> names;
  std::ranges::for_each(entries_, [&](const auto& entry) { names.push_back(entry.first); });
  return names;
}

void Zip::verify_checksum(const std::string& record) {
  uint32_t sum = 0;
  if (const size_t size = size_of(record); size > 0) {
    std::vector<char> chunk(std::min<size_t>(size, 256 << 10));
    auto chunks = reader_.createChunkReaderIter(record, size, chunk.size());
    while (const size_t bytes = chunks.next(chunk.data())) {
      sum = checksum(chunk.data(), bytes, sum);
    }
  }
  check_sum(record, sum);
}

void Zip::verify_storages() const {
  std::atomic<size_t> next = 0;
  at::parallel_for(0, at::get_num_threads(), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (size_t i = next++; i < storages_.size(); i = next++) {
      const auto& [record, storage] = storages_[i];
      check_sum(record, checksum(storage.data(), storage.nbytes()));
    }
  });
}

void Zip::check_sum(const std::string& record, uint32_t sum) const {
  TORCH_CHECK(sum == entry(record).checksum, "the checksum of its record ", record, " is wrong");
}

std::string Zip::text(const std::string& record) {
  std::string text(size_of(record), '\0');
  reader_.getRecord(record, text.data(), text.size());
  return text;
}

c10::Storage Zip::storage(const std::string& record, size_t bytes, bool maps) {
  TORCH_CHECK(size_of(record) == bytes, "its record ", record, " has the wrong size");
  if (maps && !entry(record).is_compressed) {
    const size_t offset = reader_.getRecordOffset(record);
    TORCH_CHECK(offset <= input_->size() - bytes, "its record ", record, " lies past its end");
    if (c10::Storage mapped = offset % c10::gAlignment == 0 ? input_->map(offset, bytes) : c10::Storage()) {
      return storages_.emplace_back(record, mapped).second;
    }
  }
  c10::Storage copy = allocate_storage(bytes);
  if (bytes > 0) {
    reader_.getRecord(record, copy.mutable_data(), bytes);
  }
  return storages_.emplace_back(record, copy).second;
}

const Zip::Entry& Zip::entry(const std::string& record) const {
  TORCH_CHECK(has(record), "its record ", record, " is missing");
  return entries_.at(record);
}

size_t Zip::size_of(const std::string& record) {
  constexpr size_t kMaxDeflation = 1032;
  const size_t most = input_->size() * (entry(record).is_compressed ? kMaxDeflation : 1);
  const size_t size = reader_.getRecordSize(record);
  TORCH_CHECK(size <= most, "its record ", record, " is larger than it");
  return size;
}

}  // namespace stillrun
