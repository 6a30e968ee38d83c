/* The functions of keyengine._native; their contracts are in _native.pyi. */
#ifndef KEYENGINE_NATIVE_H
#define KEYENGINE_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "sha256.h"

/* Below this many bytes the work takes less time than winning the GIL back can. */
enum { KE_RELEASE_GIL_BYTES = 256 * 1024 };

extern ke_kernel ke_kernels[KE_MAX_KERNELS];
extern int ke_kernel_count;

PyObject *ke_pack_ints(PyObject *module, PyObject *sequence);
PyObject *ke_pack_buffer(PyObject *module, PyObject *args);
PyObject *ke_pack_json(PyObject *module, PyObject *source);
PyObject *ke_chain(PyObject *module, PyObject *args);
PyObject *ke_tuple_step(PyObject *module, PyObject *args);

#endif
