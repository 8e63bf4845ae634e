// The fuzz target of format 2's parsers. `runtime_tests` drives it with seeded edits, and libFuzzer can link it too.

#include "tests/fuzz/reader_target.h"

#include "runtime/archive/packed.h"
#include "runtime/program/text.h"
#include "runtime/weights/weight.h"

namespace stillrun::testing {
namespace {

std::string archive_of(std::string_view manifest, std::string_view program) {
  std::string bytes;
  caffe2::serialize::PyTorchStreamWriter zip([&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  const std::string zeros(128, '\0');
  zip.writeRecord(kVersionRecord, kPackedVersion.data(), kPackedVersion.size());
  zip.writeRecord(kManifestRecord, manifest.data(), manifest.size());
  zip.writeRecord(program_record(0), program.data(), program.size());
  zip.writeRecord(weight_record(0, 0), zeros.data(), zeros.size());
  zip.writeRecord(weight_record(1), zeros.data(), 8);
  zip.writeEndOfFile();
  return bytes;
}

}  // namespace

bool reads_as_archive(std::string_view input) {
  const size_t cut = std::min(input.find('\0'), input.size());
  const std::string bytes = archive_of(input.substr(0, cut), input.substr(std::min(cut + 1, input.size())));
  Archive archive;
  try {
    archive = read_archive(Input::of_bytes(bytes, "the input"));
  } catch (const c10::Error&) {
    return false;
  }
  // A sanitiser sees any element that lies out of bounds.
  std::vector<Weight::Lease> leases;
  std::ranges::for_each(archive.weights, [&](const auto& weight) { leases.push_back(weight->lease()); });
  std::vector<at::Tensor> tensors, again;
  const std::string text = to_text(archive.main().program, tensors);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() < 1 << 16) {
      tensor.clone(c10::MemoryFormat::Contiguous);
    }
  }
  to_text(parse_program(text, tensors), again);
  TORCH_CHECK(again.size() == tensors.size(), "a tensor was lost");
  return true;
}

}  // namespace stillrun::testing

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it so.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  stillrun::testing::reads_as_archive({reinterpret_cast<const char*>(data), size});
  return 0;
}
