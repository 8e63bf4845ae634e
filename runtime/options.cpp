#include "runtime/options.h"

#include <c10/util/Exception.h>

namespace stillrun {

Linear parse_linear(std::string_view name) {
  TORCH_CHECK_VALUE(name == "auto" || name == "blas", "stillrun: linear must be 'auto' or 'blas', not '", name, "'");
  return name == "auto" ? Linear::Auto : Linear::Blas;
}

}  // namespace stillrun
