#include "torch_ext/watch.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>

namespace py = pybind11;

namespace stillrun {
namespace {

struct WatchedDict {
  explicit WatchedDict(py::dict whole) : dict(std::move(whole)) {
    for (const auto& item : dict) {
      values.push_back(py::reinterpret_borrow<py::object>(item.second));
    }
  }

  bool has_changed() const {
    size_t place = 0;
    return dict.size() != values.size() ||
           std::any_of(dict.begin(), dict.end(), [&](const auto& item) { return !item.second.is(values[place++]); });
  }

  py::dict dict;
  std::vector<py::object> values;
};

struct WatchedItem {
  bool has_changed() const { return PyDict_GetItem(dict.ptr(), key.ptr()) != value.ptr(); }

  py::dict dict;
  py::object key, value;
};

struct WatchedTensor {
  explicit WatchedTensor(at::Tensor given)
      : tensor(std::move(given)),
        storage(tensor.has_storage() ? tensor.storage().getWeakStorageImpl() : decltype(storage)::reclaim(nullptr)),
        offset(tensor.has_storage() ? tensor.storage_offset() : 0),
        version(current_version()) {}

  int64_t current_version() const { return tensor.is_inference() ? 0 : tensor._version(); }

  bool has_changed() const {
    return current_version() != version ||
           (tensor.has_storage() && (tensor.storage().unsafeGetStorageImpl() != storage._unsafe_get_target() ||
                                     tensor.storage_offset() != offset));
  }

  at::Tensor tensor;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // It keeps the address from being used again.
  int64_t offset, version;
};

class Watch {
 public:
  Watch(const std::vector<py::dict>& dicts, const std::vector<std::pair<py::dict, py::object>>& items,
        const std::vector<at::Tensor>& tensors)
      : dicts_(dicts.begin(), dicts.end()), tensors_(tensors.begin(), tensors.end()) {
    for (const auto& [dict, key] : items) {
      items_.push_back({dict, key, dict[key]});
    }
  }

  bool sees_a_change() const {
    return std::ranges::any_of(dicts_, &WatchedDict::has_changed) ||
           std::ranges::any_of(items_, &WatchedItem::has_changed) ||
           std::ranges::any_of(tensors_, &WatchedTensor::has_changed);
  }

  /// For the collector of cycles, since a module holds its watch.
  int traverse(visitproc visit, void* arg) const {
    for (const WatchedDict& one : dicts_) {
      Py_VISIT(one.dict.ptr());
      for (const py::object& value : one.values) {
        Py_VISIT(value.ptr());
      }
    }
    for (const WatchedItem& one : items_) {
      Py_VISIT(one.dict.ptr());
      Py_VISIT(one.value.ptr());
    }
    return 0;
  }

 private:
  std::vector<WatchedDict> dicts_;
  std::vector<WatchedItem> items_;
  std::vector<WatchedTensor> tensors_;
};

void take_part_in_collection(PyHeapTypeObject* type) {
  type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return py::detail::is_holder_constructed(self) ? py::handle(self).cast<const Watch&>().traverse(visit, arg) : 0;
  };
}

}  // namespace

void add_watch(py::module_& module) {
  py::class_<Watch>(module, "Watch", py::custom_type_setup(take_part_in_collection))
      .def(py::init<const std::vector<py::dict>&, const std::vector<std::pair<py::dict, py::object>>&,
                    const std::vector<at::Tensor>&>())
      .def("sees_a_change", &Watch::sees_a_change);
}

}  // namespace stillrun
