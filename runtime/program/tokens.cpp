#include "runtime/program/tokens.h"

#include <charconv>

#include "runtime/program/nesting.h"

namespace stillrun {

std::string_view Tokens::peek() {
  position_ = std::min(text_.find_first_not_of(" \n", position_), text_.size());
  const std::string_view rest = text_.substr(position_);
  return rest.substr(0, std::max<size_t>(rest.find_first_of(" \n()[]{},=\""), 1));
}

bool Tokens::take(std::string_view token) {
  const bool comes = peek() == token;
  position_ += comes ? token.size() : 0;
  return comes;
}

void Tokens::expect(std::string_view token) {
  if (!take(token)) {
    refuse(c10::str("expected '", token, "'"));
  }
}

std::string_view Tokens::word() {
  const std::string_view next = peek();
  if (next.empty()) {
    refuse("the text ends too soon");
  }
  position_ += next.size();
  return next;
}

std::string Tokens::string() {
  expect("\"");
  std::string result;
  for (; position_ < text_.size() && text_[position_] != '"'; ++position_) {
    position_ += text_[position_] == '\\' && position_ + 1 < text_.size() ? 1 : 0;
    result += text_[position_];
  }
  expect("\"");
  return result;
}

template <class Number>
Number Tokens::number() {
  const std::string_view digits = word();
  Number value{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size()) {
    refuse("expected a number");
  }
  return value;
}

int64_t Tokens::integer() {
  return number<int64_t>();
}

double Tokens::real() {
  return number<double>();
}

void Tokens::list(std::string_view open, std::string_view close, c10::function_ref<void()> read_item) {
  expect(open);
  if (++depth_ > kMaxNesting + 1) {  // The parameters are a list too.
    refuse(c10::str("it nests more than ", kMaxNesting, " deep"));
  }
  for (bool is_first = true; !take(close); is_first = false) {
    if (!is_first) {
      expect(",");
    }
    read_item();
  }
  --depth_;
}

void Tokens::refuse(std::string_view fault) const {
  TORCH_CHECK(false, fault, " in line ", std::ranges::count(text_.substr(0, position_), '\n') + 1);
}

}  // namespace stillrun
