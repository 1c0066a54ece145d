// Turns the tuples that fastctc/backends/native.py builds into the structs of params.h. A tuple
// lists its struct's fields in order, with integers for pointers and enums.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>
#include <utility>

#include "params.h"

namespace fastctc {

template <class Struct>
Struct unpack(pybind11::handle fields);

// A Python value that converts to the type of whichever field it initialises.
struct Field {
  pybind11::handle value;

  template <class T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(value.cast<uintptr_t>());
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(value.cast<int>());
    } else if constexpr (std::is_class_v<T>) {
      return unpack<T>(value);
    } else {
      return value.cast<T>();
    }
  }
};

// Whether Struct has at least as many fields as there are indices.
template <class Struct, class Indices, class = void>
constexpr bool kHasFields = false;
template <class Struct, size_t... I>
constexpr bool kHasFields<Struct, std::index_sequence<I...>,
                          std::void_t<decltype(Struct{(void(I), Field{})...})>> = true;

template <class Struct, size_t... I>
Struct unpack(const pybind11::tuple& fields, std::index_sequence<I...>) {
  using OneMore = std::make_index_sequence<sizeof...(I) + 1>;
  if constexpr (kHasFields<Struct, OneMore>) {
    return unpack<Struct>(fields, OneMore{});
  } else {
    if (fields.size() != sizeof...(I)) {
      throw pybind11::type_error("fastctc's native module is out of date: install it again");
    }
    return Struct{Field{PyTuple_GET_ITEM(fields.ptr(), I)}...};
  }
}

template <class Struct>
Struct unpack(pybind11::handle fields) {
  return unpack<Struct>(fields.cast<pybind11::tuple>(), std::index_sequence<>{});
}

// Scratch memory from torch, held until this is destroyed. May be called without the GIL.
struct Scratch {
  pybind11::function empty_int32;
  pybind11::object tensor;

  void* operator()(int64_t bytes) {
    pybind11::gil_scoped_acquire held;
    tensor = empty_int32((bytes + 3) / 4);
    return reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
  }
};

}  // namespace fastctc
