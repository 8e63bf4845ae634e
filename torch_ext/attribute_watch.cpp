#include <algorithm>
#include <span>

#include "torch_ext/watch.h"

namespace py = pybind11;

namespace stillrun {
namespace {

/// It changes with each edit of the dict, on the Pythons that have it. 0 elsewhere.
uint64_t version_of([[maybe_unused]] py::handle dict) {
#if PY_VERSION_HEX < 0x030e0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict.ptr())->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

/// A Python object, and the objects that it held when the watch was made. Null stands for one that was absent.
struct Holder {
  enum class Kind : uint8_t {
    Keys,  ///< Of a dict. `held` has keys and values in turn.
    Dict,  ///< The same, and it has no others.
    List,
    Attribute,  ///< `held` has its name and its value.
    Bytes,      ///< `held` has a copy of an array's.
  };

  bool is_as_it_was() const {
    switch (kind) {
      case Kind::Dict:
        return has_only_its_items();
      case Kind::Keys:
        for (size_t i = 0; i < held.size(); i += 2) {
          if (PyDict_GetItem(object.ptr(), held[i].ptr()) != held[i + 1].ptr()) {
            return false;
          }
        }
        return true;
      case Kind::List:
        return std::ranges::equal(std::span(PySequence_Fast_ITEMS(object.ptr()), PyList_GET_SIZE(object.ptr())), held,
                                  {}, {}, [](const py::object& item) { return item.ptr(); });
      case Kind::Attribute:
        return py::getattr(object, held[0], py::handle()).is(held[1]);
      case Kind::Bytes:
        return object.attr("tobytes")().equal(held[0]);
    }
    return false;
  }

  bool has_only_its_items() const {
    PyObject *key = nullptr, *value = nullptr;
    size_t count = 0;
    for (Py_ssize_t place = 0; PyDict_Next(object.ptr(), &place, &key, &value) != 0; count += 2) {
      if (count == held.size() || key != held[count].ptr() || value != held[count + 1].ptr()) {
        return false;
      }
    }
    return count == held.size();
  }

  Kind kind;
  py::object object;
  std::vector<py::object> held;
};

class AttributeWatch {
 public:
  void add_keys(const py::dict& dict, const py::iterable& keys) {
    Holder& holder = add_dict_as(Holder::Kind::Keys, dict);
    for (const py::handle key : keys) {
      holder.held.push_back(own(key));
      holder.held.push_back(own(PyDict_GetItem(dict.ptr(), key.ptr())));
    }
  }

  void add_dict(const py::dict& dict) {
    Holder& holder = add_dict_as(Holder::Kind::Dict, dict);
    for (const auto& [key, value] : dict) {
      holder.held.push_back(own(key));
      holder.held.push_back(own(value));
    }
  }

  void add_class(const py::type& type, const py::iterable& names) {
    if (PyObject* dict = reinterpret_cast<PyTypeObject*>(type.ptr())->tp_dict) {
      add_keys(py::reinterpret_borrow<py::dict>(dict), names);
    }
  }

  void add_list(const py::list& list) {
    Holder& holder = others_.emplace_back(Holder{Holder::Kind::List, list});
    for (const py::handle item : list) {
      holder.held.push_back(own(item));
    }
  }

  void add_attribute(const py::object& object, const py::str& name) {
    others_.push_back({Holder::Kind::Attribute, object, {name, py::getattr(object, name, py::handle())}});
  }

  void add_array(const py::object& array) {
    others_.push_back({Holder::Kind::Bytes, array, {array.attr("tobytes")()}});
  }

  void add_type_of(const py::object& object) { types_.emplace_back(object, py::type::of(object)); }

  /// After a call of a large model none of this is in a cache, so the common case reads one word of each object.
  bool sees_change() {
    for (size_t i = 0; i < versions_.size(); ++i) {
      if (const uint64_t version = version_of(versions_[i].first); version == 0 || version != versions_[i].second) {
        if (!dicts_[i].is_as_it_was()) {
          return true;
        }
        versions_[i].second = version;
      }
    }
    return !std::ranges::all_of(types_, [](const auto& pair) {
      return py::type::handle_of(pair.first).is(pair.second);
    }) || !std::ranges::all_of(others_, &Holder::is_as_it_was);
  }

  /// For the collector of cycles, since a module holds its watch.
  int traverse(visitproc visit, void* arg) const {
    for (const std::vector<Holder>* holders : {&dicts_, &others_}) {
      for (const Holder& holder : *holders) {
        Py_VISIT(holder.object.ptr());
        for (const py::object& value : holder.held) {
          Py_VISIT(value.ptr());
        }
      }
    }
    for (const auto& [object, type] : types_) {
      Py_VISIT(object.ptr());
      Py_VISIT(type.ptr());
    }
    return 0;
  }

 private:
  static py::object own(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

  Holder& add_dict_as(Holder::Kind kind, const py::dict& dict) {
    versions_.emplace_back(dict, version_of(dict));
    return dicts_.emplace_back(Holder{kind, dict});
  }

  std::vector<std::pair<py::handle, uint64_t>> versions_;  // Of `dicts_`.
  std::vector<Holder> dicts_, others_;
  std::vector<std::pair<py::object, py::object>> types_;
};

void take_part_in_collection(PyHeapTypeObject* type) {
  type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return py::detail::is_holder_constructed(self) ? py::handle(self).cast<const AttributeWatch&>().traverse(visit, arg)
                                                   : 0;
  };
}

}  // namespace

void add_attribute_watch(py::module_& module) {
  py::class_<AttributeWatch>(module, "AttributeWatch", py::custom_type_setup(take_part_in_collection))
      .def(py::init())
      .def("add_keys", &AttributeWatch::add_keys)
      .def("add_dict", &AttributeWatch::add_dict)
      .def("add_class", &AttributeWatch::add_class)
      .def("add_list", &AttributeWatch::add_list)
      .def("add_attribute", &AttributeWatch::add_attribute)
      .def("add_array", &AttributeWatch::add_array)
      .def("add_type_of", &AttributeWatch::add_type_of)
      .def("sees_change", &AttributeWatch::sees_change);
}

}  // namespace stillrun
