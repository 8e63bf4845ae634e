// Puts the tensors of a request together as the arguments of `forward`.

#pragma once

#include "protocol.h"

namespace server {

/// Each input has the name that the model's metadata lists. The model itself reports a missing argument.
stillrun::Model::Keywords bind_inputs(const Json& inputs, std::string_view binary, const Served& served);

}  // namespace server
