// Starts a Triton kernel's variant that kernels/common/launch.py has remembered. In Python, finding
// it would take longer than the launch does.
//
// A key has to tell apart all that Triton specialises on for an NVIDIA GPU: a tensor's dtype and
// 16-byte alignment; an integer's width, and whether it is 1 or a multiple of 16. It has no size,
// so changing lengths do not defeat it. It is finer than Triton's, as it ignores
// `do_not_specialize`.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "bindings/tensors.h"

namespace fastctc {

class LaunchKey {
 public:
  // Bytes, or None if there is a value of a kind that this does not know. `knobs` is Triton's
  // module of settings. Instrumented kernels have further settings, and so get no key.
  static pybind11::object of(pybind11::handle knobs, pybind11::handle kernel,
                             pybind11::handle device, pybind11::handle args,
                             pybind11::handle settings) {
    const pybind11::object runtime = knobs.attr(FASTCTC_STRING("runtime"));
    const pybind11::object compilation = knobs.attr(FASTCTC_STRING("compilation"));
    if (PyObject_IsTrue(compilation.attr(FASTCTC_STRING("instrumentation_mode")).ptr()))
      return pybind11::none();
    LaunchKey key;
    key.append(&kernel.ptr(), sizeof(PyObject*));
    bool known = key.add_value(device.ptr()) && key.add_class(args.ptr()) &&
                 key.add_value(runtime.attr(FASTCTC_STRING("debug")).ptr());
    for (const auto [name, value] : pybind11::reinterpret_borrow<pybind11::dict>(settings)) {
      known = known && key.add_value(name.ptr()) && key.add_value(value.ptr());
    }
    return known ? pybind11::object(pybind11::bytes(key.text_, key.size_)) : pybind11::none();
  }

 private:
  // False once there is no more room.
  bool append(const void* bytes, size_t count) {
    if (count > sizeof text_ - size_) return false;
    std::memcpy(text_ + size_, bytes, count);
    return size_ += count, true;
  }

  template <class... Codes>
  bool add(Codes... codes) {
    const char bytes[] = {char(codes)...};
    return append(bytes, sizeof bytes);
  }

  bool add_class(PyObject* value) {
    if (PyLong_CheckExact(value)) {
      int overflow;
      const long long n = PyLong_AsLongLongAndOverflow(value, &overflow);
      if (!overflow) return add('i', n == int32_t(n), n == 1, n % 16 == 0);
      const unsigned long long large = PyLong_AsUnsignedLongLong(value);
      return PyErr_Occurred() ? (PyErr_Clear(), false) : add('u', large % 16 == 0);
    }
    if (PyFloat_CheckExact(value)) return add('f');
    if (value == Py_None || PyBool_Check(value)) return add_value(value);
    if (PyTuple_CheckExact(value)) {
      if (!add('(')) return false;
      for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
        if (!add_class(PyTuple_GET_ITEM(value, i))) return false;
      }
      return add(')');
    }
    dlpack::Description d;
    if (!dlpack::describe(value, d)) return false;
    // An empty tensor's `data_ptr()` is null, wherever its storage is.
    const bool empty = std::find(d.shape, d.shape + d.dimensions, 0) != d.shape + d.dimensions;
    return add('*', d.kind, d.bits, empty, reinterpret_cast<uintptr_t>(d.address()) % 16 == 0);
  }

  bool add_value(PyObject* value) {
    if (value == Py_None || PyBool_Check(value))
      return add(value == Py_None ? 'n' : 'b', value == Py_True);
    if (PyLong_CheckExact(value)) {
      int overflow;
      const long long n = PyLong_AsLongLongAndOverflow(value, &overflow);
      return !overflow && add('I') && append(&n, sizeof n);
    }
    Py_ssize_t size;
    if (!PyUnicode_CheckExact(value)) return false;
    const char* letters = PyUnicode_AsUTF8AndSize(value, &size);
    if (!letters) throw pybind11::error_already_set();
    return add('s') && append(letters, size + 1);
  }

  char text_[1024];
  size_t size_ = 0;
};

// Whether a profiler has a hook of this name, which only Triton's own launcher calls.
inline bool is_hooked(pybind11::handle runtime, PyObject* name) {
  const pybind11::object hook = runtime.attr(name);
  return PyObject_IsTrue(pybind11::getattr(hook, FASTCTC_STRING("calls"), hook).ptr());
}

// The first fields of `_Variant` in kernels/common/launch.py. They are read by their places, since
// this runs for every launch.
enum VariantField { kFunction, kLeadingArguments, kTakesOneTuple, kConstants };

inline void start(pybind11::tuple variant, pybind11::tuple grid, PyObject* stream, PyObject* args) {
  const auto field = [&](VariantField which) { return PyTuple_GET_ITEM(variant.ptr(), which); };
  PyObject* const leading = field(kLeadingArguments);
  pybind11::object own = owned(PySequence_Concat(args, field(kConstants)));
  if (field(kTakesOneTuple) == Py_True) own = owned(PyTuple_Pack(1, own.ptr()));
  const pybind11::int_ one(1);
  std::vector<PyObject*> all;
  all.reserve(4 + PyTuple_GET_SIZE(leading) + PyTuple_GET_SIZE(own.ptr()));
  for (size_t i = 0; i < 3; ++i)
    all.push_back(i < grid.size() ? PyTuple_GET_ITEM(grid.ptr(), i) : one.ptr());
  all.push_back(stream);
  for (PyObject* part : {leading, own.ptr()}) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(part); ++i)
      all.push_back(PyTuple_GET_ITEM(part, i));
  }
  owned(PyObject_Vectorcall(field(kFunction), all.data(), all.size(), nullptr));
}

// Takes the variants by key, a stream, a grid, and then the arguments of LaunchKey::of. Returns
// whether there was one to start. It is a plain C function, since pybind11's dispatch is slow.
inline PyObject* direct_launch(PyObject*, PyObject* const* given, Py_ssize_t count) try {
  if (count != 8) throw pybind11::type_error("fastctc's native module is out of date");
  const pybind11::handle grid = given[2], knobs = given[3], args = given[6], settings = given[7];
  const pybind11::object key = LaunchKey::of(knobs, given[4], given[5], args, settings);
  PyObject* variant = PyDict_GetItem(given[0], key.ptr());
  if (!variant) Py_RETURN_FALSE;
  const auto held = pybind11::reinterpret_borrow<pybind11::tuple>(variant);
  const pybind11::object runtime = knobs.attr(FASTCTC_STRING("runtime"));
  if (is_hooked(runtime, FASTCTC_STRING("launch_enter_hook")) ||
      is_hooked(runtime, FASTCTC_STRING("launch_exit_hook"))) {
    Py_RETURN_FALSE;
  }
  start(held, pybind11::reinterpret_borrow<pybind11::object>(grid), given[1], args.ptr());
  Py_RETURN_TRUE;
} catch (pybind11::error_already_set& error) {
  return error.restore(), nullptr;
} catch (const std::exception& error) {
  return PyErr_SetString(PyExc_RuntimeError, error.what()), nullptr;
}

}  // namespace fastctc
