#include "runtime/archive/checksums.h"

#include <caffe2/serialize/crc_alt.h>
#include <caffe2/serialize/inline_container.h>

#include <cstring>
#include <istream>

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

std::string read_directory(std::istream& in) {
  constexpr uint64_t kEndBytes = 22;
  constexpr uint64_t kLocatorBytes = 20;  // It precedes the end record, and points to the one with 64-bit fields.
  const auto file_bytes = static_cast<uint64_t>(in.seekg(0, std::ios::end).tellg());
  const auto read = [&](uint64_t offset, uint64_t size) {
    TORCH_CHECK(offset <= file_bytes && size <= file_bytes - offset, kBadDirectory);
    std::string bytes(size, '\0');
    TORCH_CHECK(in.seekg(static_cast<std::streamoff>(offset)).read(bytes.data(), std::ssize(bytes)), kBadDirectory);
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

uint32_t checksum_of(caffe2::serialize::PyTorchStreamReader& reader, const std::string& record) {
  std::vector<char> chunk(std::min<size_t>(reader.getRecordSize(record), 256 << 10));
  auto chunks = reader.createChunkReaderIter(record, reader.getRecordSize(record), chunk.size());
  uint32_t checksum = 0;
  while (const size_t bytes = chunks.next(chunk.data())) {
    checksum = crc32_fast(chunk.data(), bytes, checksum);
  }
  return checksum;
}

}  // namespace

void verify_checksums(std::istream& archive) {
  constexpr size_t kNameOffset = 46;
  caffe2::serialize::PyTorchStreamReader reader(&archive);
  const std::string directory = read_directory(archive);
  for (std::string_view entry = directory; entry.starts_with("PK\1\2");) {
    const size_t name_bytes = field<uint16_t>(entry, 28);
    const size_t bytes = kNameOffset + name_bytes + field<uint16_t>(entry, 30) + field<uint16_t>(entry, 32);
    TORCH_CHECK(bytes <= entry.size(), kBadDirectory);
    const std::string_view path = entry.substr(kNameOffset, name_bytes);
    const std::string record(path.substr(path.find('/') + 1));
    // PyTorch writes 0 when it is told to skip checksums.
    if (const auto stated = field<uint32_t>(entry, 16); stated != 0 && reader.hasRecord(record)) {
      TORCH_CHECK(checksum_of(reader, record) == stated, "the checksum of its record ", record, " is wrong");
    }
    entry.remove_prefix(bytes);
  }
}

}  // namespace stillrun
