// The bodies of the Open Inference Protocol's requests and responses. Nothing here knows of sockets.

#pragma once

#include <stillrun/model.h>

#include <string>
#include <string_view>

namespace server {

struct Reply {
  int status;
  std::string body;  ///< JSON.
};

/// Answers an inference request. A bad one, or one that the model refuses, gets a 400 with the cause.
Reply infer(const stillrun::Model& model, const std::string& model_name, std::string_view body);

Reply ready(const std::string& model_name);

/// `cause` may hold any bytes.
Reply failure(int status, std::string_view cause);

}  // namespace server
