// Reads tensors, through DLPack or through Python, so that nothing here includes torch.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "bindings/dlpack.h"
#include "shared/common/params.h"

namespace fastctc {

// A Python string that is made once and never freed.
#define FASTCTC_STRING(text)                                        \
  [] {                                                              \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }()

inline pybind11::object owned(PyObject* result) {
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// The kernels take null for a tensor that was not given. One whose memory has been freed, as FSDP
// frees parameters, has null plus its offset.
inline void* checked(void* address, pybind11::handle tensor) {
  if (reinterpret_cast<uintptr_t>(address) < 4096 && tensor.attr("numel")().cast<int64_t>() > 0) {
    throw std::runtime_error("fastctc was given a tensor whose memory has been freed");
  }
  return address;
}

inline void* address_of(pybind11::handle tensor) {
  if (tensor.is_none()) return nullptr;
  if (dlpack::Description d; dlpack::describe(tensor.ptr(), d)) return checked(d.address(), tensor);
  const auto address = owned(PyObject_CallMethodNoArgs(tensor.ptr(), FASTCTC_STRING("data_ptr")));
  return checked(reinterpret_cast<void*>(address.cast<uintptr_t>()), tensor);
}

inline pybind11::tuple shape_of(pybind11::handle tensor) {
  return owned(PyObject_GetAttr(tensor.ptr(), FASTCTC_STRING("shape")));
}

inline int dimensions_of(pybind11::handle tensor) {
  if (dlpack::Description d; dlpack::describe(tensor.ptr(), d)) return d.dimensions;
  return int(shape_of(tensor).size());
}

inline int64_t size_of(pybind11::handle tensor, int dimension) {
  if (dlpack::Description d; dlpack::describe(tensor.ptr(), d)) return d.shape[dimension];
  return shape_of(tensor)[dimension].cast<int64_t>();
}

inline pybind11::tuple strides_of(pybind11::handle tensor) {
  return owned(PyObject_CallMethodNoArgs(tensor.ptr(), FASTCTC_STRING("stride")));
}

// In the order of Dtype. A module fills it when it is imported.
inline PyObject* kDtypes[3];

inline void learn_dtypes() {
  const auto torch = pybind11::module_::import("torch");
  int i = 0;
  for (const char* name : {"float32", "bfloat16", "float16"}) {
    kDtypes[i++] = pybind11::object(torch.attr(name)).release().ptr();
  }
}

inline Dtype dtype_of(pybind11::handle tensor) {
  const auto dtype = owned(PyObject_GetAttr(tensor.ptr(), FASTCTC_STRING("dtype")));
  for (int i = 0; i < 3; ++i) {
    if (dtype.ptr() == kDtypes[i]) return static_cast<Dtype>(i);
  }
  throw pybind11::type_error("fastctc's kernels do not take " + std::string(pybind11::str(dtype)));
}

// A tensor with two dimensions is one sample.
inline Rows rows_of(pybind11::handle tensor) {
  if (dlpack::Description d; dlpack::describe(tensor.ptr(), d)) {
    const auto last = [&](const int64_t* sizes, int i, int64_t otherwise) {
      return i <= d.dimensions ? sizes[d.dimensions - i] : otherwise;
    };
    const bool usual = d.kind == dlpack::kFloat && d.bits == 32;
    return {checked(d.address(), tensor), usual ? Dtype::float32 : dtype_of(tensor),
            last(d.shape, 3, 1),          last(d.shape, 2, 1),
            last(d.shape, 1, 1),          last(d.strides, 3, 0),
            last(d.strides, 2, 0),        last(d.strides, 1, 0)};
  }
  const pybind11::tuple shape = shape_of(tensor);
  const pybind11::tuple strides = strides_of(tensor);
  const auto last = [](const pybind11::tuple& sizes, size_t i, int64_t otherwise) {
    return i <= sizes.size() ? sizes[sizes.size() - i].cast<int64_t>() : otherwise;
  };
  return {address_of(tensor), dtype_of(tensor),    last(shape, 3, 1),   last(shape, 2, 1),
          last(shape, 1, 1),  last(strides, 3, 0), last(strides, 2, 0), last(strides, 1, 0)};
}

// The same rows, where the tensor was (T, B, V).
inline Rows from_time_major(Rows rows) {
  std::swap(rows.batch, rows.time);
  std::swap(rows.stride_b, rows.stride_t);
  return rows;
}

inline Upstream upstream_of(pybind11::handle tensor) {
  if (dlpack::Description d; dlpack::describe(tensor.ptr(), d)) {
    return {static_cast<float*>(checked(d.address(), tensor)), d.dimensions ? d.strides[0] : 0};
  }
  const pybind11::tuple strides = strides_of(tensor);
  return {static_cast<float*>(address_of(tensor)),
          strides.empty() ? 0 : strides[0].cast<int64_t>()};
}

// Scratch memory from torch, held until this is destroyed. May be called without the GIL.
struct Scratch {
  pybind11::handle allocator;  // from a shape, strides and a dtype to a tensor on the device
  pybind11::object tensor;

  void* operator()(int64_t bytes) {
    pybind11::gil_scoped_acquire held;
    const auto float32 = pybind11::handle(kDtypes[int(Dtype::float32)]);
    tensor = allocator(pybind11::make_tuple((bytes + 3) / 4), pybind11::make_tuple(1), float32);
    return address_of(tensor);
  }
};

}  // namespace fastctc
