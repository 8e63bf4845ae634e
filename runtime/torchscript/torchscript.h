#pragma once

// The adapter for TorchScript. The heavy headers of `torch::jit` stay behind this one. A module is its object.

#include <caffe2/serialize/read_adapter_interface.h>

#include <span>

#include "runtime/program/program.h"

namespace torch::jit {
struct Function;
struct Module;
}  // namespace torch::jit

namespace stillrun {

/// A graph for each public method, with all calls inlined and forks run on the spot, as in eager.
Program import_script(const ObjectPtr& module);

/// A module with no method, and with those attributes of `root`.
ObjectPtr module_holding(const c10::ivalue::Object& root, std::span<const size_t> slots);

ObjectPtr object_of(const torch::jit::Module& module);
ObjectPtr module_calling(torch::jit::Function& function);

/// A module with a method for each schema, which is `callee.call(name, arguments)`.
ObjectPtr module_forwarding_to(const c10::IValue& callee, std::span<const c10::FunctionSchema> schemas);

/// The files that an archive holds beside its module, by name.
using ExtraFiles = std::unordered_map<std::string, std::string>;

ObjectPtr load_module(const std::shared_ptr<caffe2::serialize::ReadAdapterInterface>& archive);

/// Refuses a module that holds what an archive cannot give back. `write` must take all that it is given.
void save_module(const ObjectPtr& module, const std::function<size_t(const void*, size_t)>& write,
                 const ExtraFiles& files);

}  // namespace stillrun
