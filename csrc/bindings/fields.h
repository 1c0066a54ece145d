// Reads Python's named tuples and dicts by the names of their fields.
//
// A struct in namespace `python` lists the fields that it expects:
//
//   struct Alignment {
//     FASTCTC_FIELDS(labels, scores, found);
//   };
//
// Their order is of no account. If Python has a field more or less, or under another name, reading
// raises TypeError. Each family's header then makes its kernels' parameters from such structs, and
// names every member as it does so. The compiler refuses one that is left out.
//
// A named tuple's names are looked up only the first time that its class is seen. Keyword arguments
// through pybind11 would cost more than a small kernel does.
#pragma once

#include <array>
#include <initializer_list>
#include <string>
#include <type_traits>
#include <utility>

#include "bindings/tensors.h"

#pragma GCC diagnostic error "-Wmissing-field-initializers"

#define FASTCTC_FIELDS(...)                           \
  static constexpr const char* kNames = #__VA_ARGS__; \
  Value __VA_ARGS__

namespace fastctc {

template <class Struct>
Struct read_fields(pybind11::handle source);

// A Python value, which converts to the type of whatever it initialises. A tensor stands for its
// address, or for a struct that describes it. None stands for a null one.
struct Value {
  pybind11::handle object;  // which its tuple or dict keeps alive

  bool is_none() const { return object.is_none(); }
  int dimensions() const { return dimensions_of(object); }
  int64_t size(int dimension) const { return size_of(object, dimension); }
  Dtype dtype() const { return is_none() ? Dtype{} : dtype_of(object); }

  template <class T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(address_of(object));
    } else if constexpr (std::is_arithmetic_v<T>) {
      return object.cast<T>();
    } else if constexpr (std::is_same_v<T, Rows>) {
      return is_none() ? Rows{} : rows_of(object);
    } else if constexpr (std::is_same_v<T, Upstream>) {
      return is_none() ? Upstream{} : upstream_of(object);
    } else {
      return read_fields<T>(object);
    }
  }

  // The choice that this string names.
  template <class Enum>
  Enum one_of(std::initializer_list<std::pair<const char*, Enum>> choices) const {
    if (PyUnicode_Check(object.ptr())) {
      for (const auto& [name, choice] : choices) {
        if (PyUnicode_CompareWithASCIIString(object.ptr(), name) == 0) return choice;
      }
    }
    throw pybind11::value_error("fastctc's kernels do not know " +
                                std::string(pybind11::repr(object)));
  }
};

// Takes "first, second, ...". The strings are never freed.
template <size_t Count>
std::array<PyObject*, Count> intern_names(const std::string& names) {
  std::array<PyObject*, Count> interned;
  size_t end = 0;
  for (PyObject*& name : interned) {
    const size_t start = names.find_first_not_of(", ", end);
    end = names.find(',', start);
    name =
        owned(PyUnicode_InternFromString(names.substr(start, end - start).c_str())).release().ptr();
  }
  return interned;
}

[[noreturn]] inline void refuse_fields(pybind11::handle source, const char* names) {
  PyErr_Clear();
  throw pybind11::type_error(
      std::string("fastctc's native module is out of date: install it again. It expects a ") +
      Py_TYPE(source.ptr())->tp_name + " to have exactly the fields " + names);
}

// Where a class of named tuples has each of a struct's fields.
template <size_t Count>
struct Places {
  PyTypeObject* type = nullptr;  // never freed, so that no other class can get its address
  std::array<Py_ssize_t, Count> of_field{};
};

template <size_t Count>
Places<Count> find_places(pybind11::handle source, const std::array<PyObject*, Count>& names,
                          const char* all_names) {
  const pybind11::object fields = pybind11::getattr(source, "_fields", pybind11::tuple());
  if (!PyTuple_Check(source.ptr()) || pybind11::len(fields) != Count) {
    refuse_fields(source, all_names);
  }
  Places<Count> places;
  for (size_t i = 0; i < Count; ++i) {
    places.of_field[i] = PySequence_Index(fields.ptr(), names[i]);
    if (places.of_field[i] < 0) refuse_fields(source, all_names);
  }
  places.type = Py_TYPE(source.ptr());
  Py_INCREF(places.type);
  return places;
}

inline Value read_item(pybind11::handle dict, PyObject* name, const char* all_names) {
  PyObject* value = PyDict_GetItem(dict.ptr(), name);
  if (!value) refuse_fields(dict, all_names);
  return {value};
}

template <class Struct, size_t... Index>
Struct read_fields(pybind11::handle source, std::index_sequence<Index...>) {
  constexpr Py_ssize_t kCount = sizeof...(Index);
  static const auto names = intern_names<kCount>(Struct::kNames);
  if (PyDict_Check(source.ptr())) {
    if (PyDict_GET_SIZE(source.ptr()) != kCount) refuse_fields(source, Struct::kNames);
    return {read_item(source, names[Index], Struct::kNames)...};
  }
  static Places<kCount> places;  // of the class that was last seen. The GIL guards it.
  if (Py_TYPE(source.ptr()) != places.type) places = find_places(source, names, Struct::kNames);
  if (PyTuple_GET_SIZE(source.ptr()) != kCount) refuse_fields(source, Struct::kNames);
  return {Value{PyTuple_GET_ITEM(source.ptr(), places.of_field[Index])}...};
}

template <class Struct>
Struct read_fields(pybind11::handle source) {
  return read_fields<Struct>(source, std::make_index_sequence<sizeof(Struct) / sizeof(Value)>{});
}

}  // namespace fastctc
