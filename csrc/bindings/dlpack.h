// Reads a tensor through DLPack's C exchange API, which torch offers on its tensor type. That is
// one C call, where asking for the address, dtype, shape and strides through Python is four slow
// ones.
#pragma once

#include <Python.h>

#include <cstdint>

namespace fastctc::dlpack {

// The layouts that DLPack 1.x fixes for a tensor's description and for the table of functions.
struct Description {
  char* data;
  int32_t device_type, device_index, dimensions;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  void* address() const { return data ? data + byte_offset : nullptr; }
};

constexpr uint8_t kFloat = 2;

struct Table {
  uint32_t major, minor;
  const void *older_table, *unused[3];
  int (*describe)(void* tensor, Description*);
};

inline const Table* table = nullptr;
inline PyTypeObject* tensor_class = nullptr;

inline void learn(PyObject* tensor_type) {
  if (PyObject* capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__")) {
    const auto* found = static_cast<Table*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (found && found->major == 1 && found->describe) table = found;
    Py_DECREF(capsule);
  }
  tensor_class = reinterpret_cast<PyTypeObject*>(tensor_type);
  PyErr_Clear();
}

// False where Python has to be asked instead.
inline bool describe(PyObject* tensor, Description& out) {
  if (!table || !PyObject_TypeCheck(tensor, tensor_class)) return false;
  if (table->describe(tensor, &out) == 0) return out.strides || out.dimensions == 0;
  PyErr_Clear();
  return false;
}

}  // namespace fastctc::dlpack
