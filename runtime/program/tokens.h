#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace stillrun {

/// Reads text made of words, of the marks `()[]{},=`, and of strings as `std::quoted` writes them.
/// Each fault throws, with its line.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) {}

  bool at_end() { return peek().empty(); }

  /// The next word or mark, which stays to be read.
  std::string_view peek();

  /// Reads the word or mark if it comes next.
  bool take(std::string_view token);
  void expect(std::string_view token);

  std::string_view word();
  std::string string();
  int64_t integer();
  double real();

  /// Calls `read_item` for each item between two marks, with commas between. Lists nest `kMaxNesting` deep at most.
  void list(std::string_view open, std::string_view close, c10::function_ref<void()> read_item);

  [[noreturn]] void refuse(std::string_view fault) const;

 private:
  template <class Number>
  Number number();

  std::string_view text_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace stillrun
