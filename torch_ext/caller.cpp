#include "torch_ext/caller.h"

#include <c10/util/ScopeExit.h>
#include <sys/syscall.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <unistd.h>

#include "runtime/engine/arguments.h"
#include "stillrun/errors.h"

namespace py = pybind11;

namespace stillrun {
namespace {

struct Callee {
  std::shared_ptr<const Engine> engine;
  std::string name;
  const Method* method = nullptr;
};

enum class Diverted : uint8_t { Never, OtherCounts, Always };

struct Caller {
  PyObject base;
  Callee* callee;
  Diverted diverted;
};

PyTypeObject* caller_type = nullptr;

Caller& as_caller(py::handle object) {
  TORCH_CHECK_TYPE(PyObject_TypeCheck(object.ptr(), caller_type), "stillrun: expected a Caller");
  return *reinterpret_cast<Caller*>(object.ptr());
}

c10::IValue to_value(const c10::Argument& argument, py::handle object) {
  if (argument.type()->kind() == c10::TypeKind::TensorType) {
    if (!THPVariable_Check(object.ptr())) {
      refuse_type(argument, Py_TYPE(object.ptr())->tp_name);
    }
    return THPVariable_Unpack(object.ptr());
  }
  try {
    return torch::jit::toIValue(object, argument.real_type(), argument.N());
  } catch (const py::cast_error&) {
    refuse_type(argument, torch::jit::friendlyTypeName(object));
  } catch (const py::error_already_set& error) {
    refuse_type(argument, c10::str(torch::jit::friendlyTypeName(object), " (", error.what(), ")"));
  }
}

/// The Python object for each of a method's arguments, or null where it takes its default.
c10::SmallVector<PyObject*, 8> order_arguments(const Method& method, PyObject* positional, PyObject* keywords) {
  c10::SmallVector<PyObject*, 8> given;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(positional); ++i) {
    given.push_back(PyTuple_GET_ITEM(positional, i));
  }
  if (!keywords && given.size() == method.schema.arguments().size()) {
    return given;
  }
  std::vector<std::string> names;
  for (const auto& [name, object] : keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict()) {
    names.push_back(name.cast<std::string>());
    given.push_back(object.ptr());
  }
  c10::SmallVector<PyObject*, 8> ordered;
  for (const std::optional<size_t> place : match_arguments(method.schema, given.size() - names.size(), names)) {
    ordered.push_back(place ? given[*place] : nullptr);
  }
  return ordered;
}

/// Lists and dicts are converted on the way in, so edits to them are carried back, as eager's caller would see them.
void write_back(const c10::IValue& value, py::handle object) {
  if (value.isList() && py::isinstance<py::list>(object)) {
    object[py::slice(py::none(), py::none(), py::none())] = torch::jit::toPyObject(value);
  } else if (value.isGenericDict() && py::isinstance<py::dict>(object)) {
    object.attr("clear")();
    object.attr("update")(torch::jit::toPyObject(value));
  } else if (value.isTuple() && py::isinstance<py::tuple>(object)) {
    for (size_t i = 0; i < value.toTupleRef().size(); ++i) {
      write_back(value.toTupleRef().elements()[i], PyTuple_GET_ITEM(object.ptr(), i));
    }
  }
}

/// Raises what the model raised: the same class if that is built into Python, and else a RuntimeError that names it.
PyObject* reraise(const torch::jit::JITException& error) {
  constexpr std::string_view kModule = "builtins.";
  const std::string name = error.getPythonClassName().value_or("");
  if (name.starts_with(kModule)) {
    py::set_error(py::module_::import("builtins").attr(name.c_str() + kModule.size()),
                  error.getOriginalMsg().value_or(error.what()).c_str());
  } else {
    py::set_error(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* reraise(const GuardError& error) {
  const char* name = dynamic_cast<const DataGuardError*>(&error) ? "DataGuardError" : "GuardError";
  py::set_error(py::module_::import("stillrun._support.errors").attr(name), error.what());
  return nullptr;
}

/// Each would be converted apart, so an edit under one name would not show under the other.
void refuse_shared_containers(py::handle object, std::unordered_set<PyObject*>& seen) {
  const bool is_dict = py::isinstance<py::dict>(object), is_list = py::isinstance<py::list>(object);
  TORCH_CHECK_VALUE(!(is_dict || is_list) || seen.insert(object.ptr()).second,
                    "stillrun: the model edits a list or a dict, and this call gives one twice. Pass a copy");
  if (is_dict || is_list || py::isinstance<py::tuple>(object)) {
    for (const py::handle item : is_dict ? object.attr("values")() : py::reinterpret_borrow<py::object>(object)) {
      refuse_shared_containers(item, seen);
    }
  }
}

PyObject* to_object(c10::IValue value) {
  if (value.isTensor() && !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
    return THPVariable_Wrap(std::move(value).toTensor());
  }
  // The collector would walk the items of a long container again and again while they are made.
  const auto resume = c10::make_scope_exit([was_on = PyGC_Disable()] { was_on ? PyGC_Enable() : 0; });
  return torch::jit::toPyObject(std::move(value)).release().ptr();
}

bool is_diverted(const Caller& caller, PyObject* positional, PyObject* keywords) {
  if (caller.diverted != Diverted::OtherCounts) {
    return caller.diverted == Diverted::Always;
  }
  return PyTuple_GET_SIZE(positional) + (keywords ? PyDict_GET_SIZE(keywords) : 0) !=
         std::ssize(caller.callee->method->schema.arguments());
}

PyObject* call(PyObject* self, PyObject* positional, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const Caller& caller = *reinterpret_cast<Caller*>(self);
  const Callee* callee = caller.callee;
  TORCH_CHECK(callee, "stillrun: make a model with stillrun.compile or stillrun.load");
  if (is_diverted(caller, positional, keywords) || torch::jit::tracer::isTracing()) {
    return PyObject_Call(py::getattr(self, "_call_slowly").ptr(), positional, keywords);
  }
  const Method& method = callee->method ? *callee->method : callee->engine->method(callee->name);
  c10::SmallVector<c10::IValue, 8> arguments = to_arguments(method, positional, keywords);
  if (!method.edited.empty()) {
    std::unordered_set<PyObject*> seen;
    for (PyObject* object : order_arguments(method, positional, keywords)) {
      refuse_shared_containers(object ? object : Py_None, seen);
    }
  }
  // Whoever drops the last reference from C++ to a tensor of Python's must take the GIL. So these outlive the call.
  const c10::SmallVector<c10::IValue, 8> given = arguments;
  const auto carry_edits_back = [&] {
    for (const size_t index : method.edited) {
      if (PyObject* object = order_arguments(method, positional, keywords)[index]) {
        write_back(given[index], object);
      }
    }
  };
  c10::IValue result;
  try {
    const py::gil_scoped_release release;
    result = callee->engine->run(method, arguments, Interrupts(check_signals));
  } catch (const torch::jit::JITException& error) {
    carry_edits_back();
    return reraise(error);
  } catch (const GuardError& error) {
    carry_edits_back();
    return reraise(error);
  } catch (...) {
    carry_edits_back();
    throw;
  }
  carry_edits_back();
  return to_object(std::move(result));
  END_HANDLE_TH_ERRORS
}

void deallocate(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete reinterpret_cast<Caller*>(self)->callee;
  type->tp_free(self);
  Py_DECREF(type);
}

}  // namespace

c10::SmallVector<c10::IValue, 8> to_arguments(const Method& method, PyObject* positional, PyObject* keywords) {
  c10::SmallVector<c10::IValue, 8> values;
  for (PyObject* object : order_arguments(method, positional, keywords)) {
    const c10::Argument& argument = method.schema.arguments()[values.size()];
    values.push_back(object ? to_value(argument, object) : argument.default_value().value());
  }
  return values;
}

void add_caller_type(py::module_& module) {
  static std::array<PyType_Slot, 4> slots{{{Py_tp_new, reinterpret_cast<void*>(PyType_GenericNew)},
                                           {Py_tp_call, reinterpret_cast<void*>(call)},
                                           {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                           {0, nullptr}}};
  static PyType_Spec spec{"stillrun._C.Caller", sizeof(Caller), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                          slots.data()};
  PyObject* type = PyType_FromSpec(&spec);
  if (!type) {
    throw py::error_already_set();
  }
  caller_type = reinterpret_cast<PyTypeObject*>(type);
  module.add_object("Caller", type);
}

void bind_caller(py::handle caller, std::shared_ptr<const Engine> engine, const std::string& method) {
  Callee*& callee = as_caller(caller).callee;
  TORCH_CHECK(!callee, "stillrun: the caller is bound already");
  const Method* found = engine->find_method(method);
  callee = new Callee{std::move(engine), method, found};
}

void divert_caller(py::handle caller, bool all) {
  Caller& self = as_caller(caller);
  TORCH_CHECK(all || (self.callee && self.callee->method), "stillrun: the caller has no method");
  self.diverted = std::max(self.diverted, all ? Diverted::Always : Diverted::OtherCounts);
}

void check_signals() {
  // Handlers run on the main thread alone, so others need not wait for the GIL. The wheels' glibc has no gettid().
  if (::syscall(SYS_gettid) == ::getpid()) {
    const py::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

}  // namespace stillrun
