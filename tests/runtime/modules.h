#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <map>
#include <string>

#include "stillrun/model.h"

namespace stillrun::testing {

/// The source of a module's methods, with its buffers. Both a model and TorchScript's interpreter can run it.
struct Script {
  std::string source;
  std::map<std::string, at::Tensor> buffers;

  Model compile(const Options& options = {}) const;
  void save(const std::filesystem::path& path) const;
  at::Tensor interpret(const std::vector<c10::IValue>& arguments) const;
};

/// Three layers, from 19 features to 5.
Script mlp();

at::Tensor noise(c10::IntArrayRef sizes);

bool close(const c10::IValue& got, const at::Tensor& want);

template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const c10::Error& error) {
    return error.msg();
  }
  return "no error";
}

inline void expect_contains(const std::string& text, const std::string& part) {
  EXPECT_NE(text.find(part), std::string::npos) << text;
}

}  // namespace stillrun::testing
