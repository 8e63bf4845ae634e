#pragma once

#include <cstddef>
#include <functional>

namespace stillrun {

/// The `with` blocks that the calls on this thread are inside, so that an error can still leave each as Python would.
class Unwinding {
 public:
  static void enter(std::function<void()> exit);
  static void leave();

  /// Runs the exits of the blocks that were entered since this was made, the innermost first. As in Python, an error
  /// of an exit takes the place of the one before it.
  void unwind() const;

 private:
  static size_t depth();

  size_t outer_ = depth();
};

}  // namespace stillrun
