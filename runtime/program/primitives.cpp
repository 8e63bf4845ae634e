#include "runtime/program/primitives.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/interned_strings.h>

#include <cmath>

#include "stillrun/errors.h"

namespace stillrun {
namespace {

using ops::Stack;
using Int = int64_t;
using Text = const std::string&;
using Tensor = const at::Tensor&;

struct Overload {
  Types inputs, results;
  std::function<void(Stack&)> run;
};

/// The types of a function's parameters and result are those of the overload.
class Table {
 public:
  template <class... Functions>
  void add(const char* name, const Functions&... functions) {
    (add_one(name, +functions), ...);
  }

  /// For a generic function of two values of one type.
  template <class... Operands, class Function>
  void add_binary(const char* name, Function /*function*/) {
    (add(name, [](Operands a, Operands b) { return Function()(a, b); }), ...);
  }

  const Overload* find(const std::string& name, const Types& inputs) const {
    for (auto [entry, end] = overloads_.equal_range(name); entry != end; ++entry) {
      if (are_equal(entry->second.inputs, inputs)) {
        return &entry->second;
      }
    }
    return nullptr;
  }

 private:
  template <class Result, class... Parameters>
  void add_one(const char* name, Result (*function)(Parameters...)) {
    const auto run = [function](Stack& stack) {
      [&]<size_t... Place>(std::index_sequence<Place...>) {
        stack = {function(stack[Place].template to<std::decay_t<Parameters>>()...)};
      }
      (std::index_sequence_for<Parameters...>());
    };
    overloads_.emplace(name,
                       Overload{{c10::getTypePtr<std::decay_t<Parameters>>()...}, {c10::getTypePtr<Result>()}, run});
  }

  std::multimap<std::string, Overload> overloads_;
};

void check_fits(bool fits) {
  if (!fits) {
    raise_in_python("builtins.OverflowError", "stillrun: arithmetic on sizes exceeds 64 bits");
  }
}

Int narrow(__int128 wide) {
  check_fits(wide == static_cast<Int>(wide));
  return static_cast<Int>(wide);
}

Int truncate(double x) {
  check_fits(x >= -0x1p63 && x < 0x1p63);
  return static_cast<Int>(x);
}

Int floor_divide(Int a, Int b) {
  if (b == 0) {
    raise_in_python("builtins.ZeroDivisionError", "integer division or modulo by zero");
  }
  const Int quotient = narrow(__int128{a} / b);
  return quotient - static_cast<Int>(a % b != 0 && (a < 0) != (b < 0));
}

Int power_of_two(Int exponent) {
  check_fits(exponent >= 0 && exponent < 63);
  return Int{1} << exponent;
}

// clang-format off
void add_arithmetic(Table& table) {
  table.add("aten::add", [](Int a, Int b) { return narrow(__int128{a} + b); });
  table.add("aten::sub", [](Int a, Int b) { return narrow(__int128{a} - b); });
  table.add("aten::mul", [](Int a, Int b) { return narrow(__int128{a} * b); });
  table.add_binary<double, Text>("aten::add", std::plus());
  table.add_binary<double>("aten::sub", std::minus());
  table.add_binary<double>("aten::mul", std::multiplies());
  table.add_binary<double>("aten::div", std::divides());
  table.add("aten::floordiv", floor_divide, [](double a, double b) { return std::floor(a / b); });
  table.add("aten::remainder", [](Int a, Int b) { return narrow(a - __int128{floor_divide(a, b)} * b); },
                               [](double a, double b) { return std::fmod(b + std::fmod(a, b), b); });
  table.add("aten::copysign", [](double a, double b) { return std::copysign(a, b); });
  table.add("aten::pow", [](double a, double b) { return std::pow(a, b); });
  table.add("aten::neg", [](Int a) { return narrow(-__int128{a}); }, [](double a) { return -a; });
  table.add("prim::abs", [](Int a) { return a < 0 ? narrow(-__int128{a}) : a; }, [](double a) { return std::abs(a); });
  table.add_binary<Int, double>("prim::min", [](auto a, auto b) { return std::min(a, b); });
  table.add_binary<Int, double>("prim::max", [](auto a, auto b) { return std::max(a, b); });
  table.add("aten::floor", [](double a) { return truncate(std::floor(a)); });
  table.add("aten::ceil", [](double a) { return truncate(std::ceil(a)); });
  table.add("aten::round", [](double a) { return std::nearbyint(a); });
  table.add("aten::sqrt", [](double a) { return std::sqrt(a); });
  table.add("aten::log", [](double a) { return std::log(a); });
  table.add("aten::sin", [](double a) { return std::sin(a); });
  table.add("aten::cos", [](double a) { return std::cos(a); });
  table.add("aten::tan", [](double a) { return std::tan(a); });
  table.add("aten::sinh", [](double a) { return std::sinh(a); });
  table.add("aten::cosh", [](double a) { return std::cosh(a); });
  table.add("aten::tanh", [](double a) { return std::tanh(a); });
  table.add("aten::asin", [](double a) { return std::asin(a); });
  table.add("aten::acos", [](double a) { return std::acos(a); });
  table.add("aten::atan", [](double a) { return std::atan(a); });
}

void add_logic(Table& table) {
  table.add_binary<Int, double, bool, Text>("aten::eq", std::equal_to());
  table.add_binary<Int, double, bool, Text>("aten::ne", std::not_equal_to());
  table.add_binary<Int, double>("aten::lt", std::less());
  table.add_binary<Int, double>("aten::le", std::less_equal());
  table.add_binary<Int, double>("aten::gt", std::greater());
  table.add_binary<Int, double>("aten::ge", std::greater_equal());
  table.add("aten::__not__", [](bool a) { return !a; });
  table.add("aten::__and__", [](bool a, bool b) { return a && b; }, [](Int a, Int b) { return a & b; });
  table.add("aten::__or__", [](bool a, bool b) { return a || b; }, [](Int a, Int b) { return a | b; });
  table.add("aten::__xor__", [](bool a, bool b) { return a != b; }, [](Int a, Int b) { return a ^ b; });
  table.add("aten::__lshift__", [](Int a, Int b) { return narrow(__int128{a} * power_of_two(b)); });
  table.add("aten::__rshift__", [](Int a, Int b) { return floor_divide(a, power_of_two(b)); });
}

void add_conversions(Table& table) {
  using Number = const c10::Scalar&;
  table.add("aten::Int", truncate, [](bool a) { return static_cast<Int>(a); }, [](Number a) { return a.toLong(); },
                         [](Tensor a) { return a.item<Int>(); });
  table.add("aten::Float", [](Int a) { return static_cast<double>(a); }, [](bool a) { return a ? 1.0 : 0.0; },
                           [](Number a) { return a.toDouble(); }, [](Tensor a) { return a.item<double>(); });
  table.add("aten::Bool", [](Int a) { return a != 0; }, [](double a) { return a != 0; },
                          [](Tensor a) { return a.is_nonzero(); });
  table.add("aten::ScalarImplicit", [](Tensor a) { return a.item(); });
}
// clang-format on

Table questions() {
  Table table;
  table.add("aten::size", [](Tensor x, Int axis) { return x.size(axis); });
  table.add("aten::stride", [](Tensor x, Int axis) { return x.stride(axis); });
  table.add("prim::is_contiguous",
            [](Tensor x, Int format) { return x.is_contiguous(static_cast<c10::MemoryFormat>(format)); });
  table.add("aten::dim", [](Tensor x) { return x.dim(); });
  table.add("aten::numel", [](Tensor x) { return x.numel(); });
  table.add("aten::storage_offset", [](Tensor x) { return x.storage_offset(); });
  table.add("prim::dtype", [](Tensor x) { return static_cast<Int>(x.scalar_type()); });
  return table;
}

Table numbers() {
  Table table;
  add_arithmetic(table);
  add_logic(table);
  add_conversions(table);
  return table;
}

TypedOperator described(const std::string& name, const Overload& overload) {
  const auto arguments = [](const Types& types) {
    std::vector<c10::Argument> result;
    std::ranges::for_each(types, [&](const c10::TypePtr& type) { result.emplace_back("", type); });
    return result;
  };
  ops::Operator op{.name = c10::Symbol::fromQualString(name), .run = overload.run, .pure = true};
  op.schema =
      std::make_shared<const c10::FunctionSchema>(name, "", arguments(overload.inputs), arguments(overload.results));
  op.access.resize(overload.inputs.size());
  return {std::move(op), overload.results};
}

/// For one that the planner carries out on tensors and containers that have no data.
TypedOperator planned(TypedOperator primitive) {
  ops::attach_rule(primitive.op);
  return primitive;
}

TypedOperator on_container(const std::string& name, const Overload& overload) {
  TypedOperator primitive = described(name, overload);
  primitive.op.access.assign(overload.inputs.size(), {.aliased = true});
  primitive.op.access[0].written = name == "aten::append";
  primitive.op.pure = name != "aten::append";
  return planned(std::move(primitive));
}

/// The stack holds the message and the class.
void raise_exception(const Stack& stack) {
  const std::string &message = stack[0].toStringRef(), &kind = stack[1].toStringRef();
  if (kind == "stillrun.GuardError") {
    throw GuardError(message);
  }
  if (kind == "stillrun.DataGuardError") {
    throw DataGuardError(message);
  }
  raise_in_python(kind, message);
}

void get_from_list(Stack& stack) {
  const c10::ArrayRef<c10::IValue> items = stack[0].toListRef();
  const Int index = stack[1].toInt();
  TORCH_CHECK_INDEX(index >= -std::ssize(items) && index < std::ssize(items), "list index out of range");
  stack = {items[index < 0 ? index + std::ssize(items) : index]};
}

void append_to_list(Stack& stack) {
  stack[0].toList().push_back(std::move(stack[1]));
  stack.pop_back();
}

void get_from_dict(Stack& stack) {
  const c10::impl::GenericDict dict = stack[0].toGenericDict();
  TORCH_CHECK(dict.contains(stack[1]), "KeyError: ", stack[1]);
  stack = {dict.at(stack[1])};
}

void list_keys(Stack& stack) {
  const c10::impl::GenericDict dict = stack[0].toGenericDict();
  const c10::impl::GenericList keys(dict.keyType());
  for (const auto& item : dict) {
    keys.push_back(item.key());
  }
  stack = {keys};
}

/// Those of a list or a dict of that type.
std::map<std::string, Overload> methods_of(const c10::TypePtr& type) {
  const c10::TypePtr integer = c10::IntType::get();
  if (const auto list = type->cast<c10::ListType>()) {
    return {{"aten::len", {{type}, {integer}, [](Stack& stack) { stack = {std::ssize(stack[0].toListRef())}; }}},
            {"aten::__getitem__", {{type, integer}, {list->getElementType()}, get_from_list}},
            {"aten::append", {{type, list->getElementType()}, {type}, append_to_list}}};
  }
  if (const auto dict = type->cast<c10::DictType>()) {
    const auto count = [](Stack& stack) { stack = {static_cast<Int>(stack[0].toGenericDict().size())}; };
    const auto contains = [](Stack& stack) { stack = {stack[0].toGenericDict().contains(stack[1])}; };
    return {{"aten::len", {{type}, {integer}, count}},
            {"aten::__getitem__", {{type, dict->getKeyType()}, {dict->getValueType()}, get_from_dict}},
            {"aten::__contains__", {{type, dict->getKeyType()}, {c10::BoolType::get()}, contains}},
            {"aten::keys", {{type}, {c10::ListType::create(dict->getKeyType())}, list_keys}}};
  }
  return {};
}

std::optional<TypedOperator> find_for_container(const std::string& name, const Types& inputs) {
  if (name == "prim::TupleConstruct") {
    const c10::TypePtr type = c10::TupleType::create(inputs);
    return TypedOperator{tuple_operator(type, inputs.size()), {type}};
  }
  if (name == "prim::TupleUnpack" && inputs.size() == 1 && inputs[0]->kind() == c10::TypeKind::TupleType) {
    const Types elements = inputs[0]->containedTypes().vec();
    return TypedOperator{unpack_operator(c10::prim::TupleUnpack, elements.size()), elements};
  }
  if (name == "prim::DictConstruct" && inputs.size() >= 2 && inputs.size() % 2 == 0 &&
      are_equal({inputs.begin() + 2, inputs.end()}, {inputs.begin(), inputs.end() - 2})) {
    const c10::TypePtr type = c10::DictType::create(inputs[0], inputs[1]);
    return TypedOperator{dict_operator(type, inputs.size()), {type}};
  }
  for (const auto& [method, overload] : inputs.empty() ? std::map<std::string, Overload>() : methods_of(inputs[0])) {
    if (method == name && are_equal(overload.inputs, inputs)) {
      return on_container(name, overload);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<TypedOperator> find_primitive(const std::string& name, const Types& inputs) {
  static const Table kNumbers = numbers();
  static const Table kQuestions = questions();
  const c10::TypePtr text = c10::StringType::get();
  if (const Overload* overload = kNumbers.find(name, inputs)) {
    return described(name, *overload);
  }
  if (const Overload* overload = kQuestions.find(name, inputs)) {
    return planned(described(name, *overload));
  }
  if (name == "aten::str" && inputs.size() == 1) {
    return described(name, {inputs, {text}, [](Stack& stack) { stack = {c10::str(stack[0])}; }});
  }
  if (name == "prim::RaiseException" && are_equal(inputs, {text, text})) {
    TypedOperator primitive = described(name, {inputs, {}, raise_exception});
    primitive.op.pure = false;
    return primitive;
  }
  return find_for_container(name, inputs);
}

}  // namespace stillrun
