// The bodies of the Open Inference Protocol's requests and responses. Nothing here knows of sockets.

#pragma once

#include <stillrun/model.h>

#include <optional>
#include <string>
#include <string_view>

#include "tensors.h"

namespace server {

/// A file holds one version of its model.
constexpr const char* kModelVersion = "1";

struct Served {
  Served(std::string name, stillrun::Model model) : name(std::move(name)), model(std::move(model)) {}

  std::string name;
  stillrun::Model model;
  stillrun::Leaves leaves = model.leaves();
};

struct Reply {
  int status;
  std::string body;                  ///< JSON, and then the bytes of any binary tensors.
  std::optional<size_t> json_bytes;  ///< Set if there are such tensors.
};

/// Answers an inference request. A bad one, or one that the model refuses, gets a 400 with the cause, and
/// a lack of memory a 503.
/// `binary` has the bytes of the inputs that are not in the JSON, one after another.
Reply infer(const Served& served, std::string_view json, std::string_view binary);

/// That of a leaf of an export's result.
std::string output_name(const std::string& field);

Reply reply(int status, const Json& body);

/// `cause` may hold any bytes.
Reply failure(int status, std::string_view cause);

}  // namespace server
