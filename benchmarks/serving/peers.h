// All that needs LibTorch's JIT headers, which are slow to compile.

#pragma once

#include <ATen/core/ivalue.h>

#include <filesystem>
#include <functional>
#include <vector>

using Arguments = std::vector<c10::IValue>;
using Call = std::function<c10::IValue(const Arguments&)>;

/// The TorchScript interpreter, on the frozen module.
Call interpreter(const std::filesystem::path& archive);

Call static_runtime(const std::filesystem::path& archive);

/// What `torch.save` wrote.
c10::IValue load_value(const std::filesystem::path& path);
