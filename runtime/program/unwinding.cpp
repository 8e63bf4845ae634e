#include "runtime/program/unwinding.h"

#include <exception>
#include <vector>

namespace stillrun {
namespace {

thread_local std::vector<std::function<void()>> exits;

}  // namespace

void Unwinding::enter(std::function<void()> exit) {
  exits.push_back(std::move(exit));
}

void Unwinding::leave() {
  exits.pop_back();
}

size_t Unwinding::depth() {
  return exits.size();
}

void Unwinding::unwind() const {
  std::exception_ptr last;
  while (exits.size() > outer_) {
    const std::function<void()> exit = std::move(exits.back());
    exits.pop_back();
    try {
      exit();
    } catch (...) {
      last = std::current_exception();
    }
  }
  if (last) {
    std::rethrow_exception(last);
  }
}

}  // namespace stillrun
