#include "torch_ext/profile.h"

#include <c10/util/ScopeExit.h>

#include <unordered_map>
#include <unordered_set>

namespace py = pybind11;

namespace stillrun {
namespace {

struct Profile {
  void on_call(PyFrameObject* frame) {
    const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    const auto [entry, is_new] = codes.try_emplace(code.ptr(), code, false);
    bool& is_skipped = entry->second.second;
    if (is_new) {
      is_skipped = !on_function(code, py::reinterpret_steal<py::object>(PyFrame_GetGlobals(frame))).cast<bool>();
    }
    skipped = is_skipped ? frame : nullptr;
  }

  py::function on_function, on_builtin;
  std::unordered_map<const PyObject*, std::pair<py::object, bool>> codes;  // With whether its calls are skipped.
  std::unordered_set<const PyMethodDef*> builtins;
  const PyFrameObject* skipped = nullptr;  // Nothing counts until it returns.
};

int note(PyObject* capsule, PyFrameObject* frame, int event, PyObject* argument) try {
  Profile& profile = *static_cast<Profile*>(PyCapsule_GetPointer(capsule, nullptr));
  if (profile.skipped) {
    profile.skipped = event == PyTrace_RETURN && frame == profile.skipped ? nullptr : profile.skipped;
  } else if (event == PyTrace_CALL) {
    profile.on_call(frame);
  } else if (event == PyTrace_C_CALL && PyCFunction_Check(argument) &&
             profile.builtins.insert(reinterpret_cast<PyCFunctionObject*>(argument)->m_ml).second) {
    profile.on_builtin(py::handle(argument));
  }
  return 0;
} catch (py::error_already_set& error) {
  error.restore();
  return -1;
}

py::object profiled(const py::function& work, const py::function& on_function, const py::function& on_builtin) {
  Profile profile{on_function, on_builtin};
  const PyThreadState* thread = PyThreadState_Get();
  const auto restore = c10::make_scope_exit(
      [function = thread->c_profilefunc, object = py::reinterpret_borrow<py::object>(thread->c_profileobj)] {
        PyEval_SetProfile(function, object.ptr());
      });
  PyEval_SetProfile(note, py::capsule(&profile).ptr());
  return work();
}

py::object unprofiled(const py::function& work, const py::args& arguments) {
  PyThreadState* thread = PyThreadState_Get();
  PyThreadState_EnterTracing(thread);
  const auto restore = c10::make_scope_exit([&] { PyThreadState_LeaveTracing(thread); });
  return work(*arguments);
}

}  // namespace

void add_profile(py::module_& module) {
  module.def("profiled", profiled);
  module.def("unprofiled", unprofiled);
}

}  // namespace stillrun
