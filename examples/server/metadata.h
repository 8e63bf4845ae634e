// What the server says of itself and of its model.

#pragma once

#include "protocol.h"

namespace server {

Reply server_metadata();
Reply model_metadata(const Served& served);
Reply ready(const Served& served);

}  // namespace server
