#pragma once

// TorchScript's modules and their methods. The heavy headers of `torch::jit` stay behind this one.

#include <c10/util/FunctionRef.h>

#include <iosfwd>
#include <map>
#include <span>

#include "runtime/graph/graph.h"

namespace torch::jit {
struct Function;
struct Module;
}  // namespace torch::jit

namespace stillrun {

/// Each gives a module that shares nothing with its source.
ObjectPtr copy_module(const torch::jit::Module& module);
ObjectPtr load_module(std::istream& archive);
ObjectPtr module_calling(torch::jit::Function& function);

/// A module with these attributes and the methods in `source`, where `_NAMESPACE.name` is an operator. It has a copy
/// of the attributes.
ObjectPtr define_module(const std::string& source, const std::map<std::string, c10::IValue>& attributes);

/// The files that an archive holds beside its module, by name.
using ExtraFiles = std::unordered_map<std::string, std::string>;

/// Replaces the text of each of `files` that the archive holds.
void read_extra_files(std::istream& archive, ExtraFiles& files);

/// Takes the next bytes of an archive, or throws.
using Sink = c10::function_ref<void(std::string_view)>;

/// Refuses a module that holds what an archive cannot give back.
void save_module(const ObjectPtr& module, Sink sink, const ExtraFiles& files);

/// A module with a method for each schema, which is `callee.call(name, arguments)`.
ObjectPtr module_forwarding_to(const c10::IValue& callee, std::span<const c10::FunctionSchema> schemas);

/// A graph for each public method, with all calls inlined and forks run on the spot, as in eager.
std::vector<Graph> import_methods(const ObjectPtr& module);

}  // namespace stillrun
