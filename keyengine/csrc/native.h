/* The functions of keyengine._native; their contracts are in _native.pyi. */
#ifndef KEYENGINE_NATIVE_H
#define KEYENGINE_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "hashing.h"

/* Below this many bytes the work takes less time than winning the GIL back can. */
enum { KE_RELEASE_GIL_BYTES = 256 * 1024 };

/* For a METH_FASTCALL function's arguments. Each sets an exception where it gives 0 or NULL. */
int ke_has_arguments(Py_ssize_t given, Py_ssize_t wanted);
int ke_read_sizes(PyObject *const *numbers, int count, Py_ssize_t *out);
const ke_kernel *ke_read_kernel(PyObject *index);

/* The records of extra keys, joined for each of `count` chunks. Free the result with PyMem_Free. */
ke_extras *ke_bind(PyObject *keys, Py_ssize_t chunk_size, Py_ssize_t lookahead, Py_ssize_t count);

typedef PyObject *ke_fast_fn(PyObject *module, PyObject *const *args, Py_ssize_t given);
ke_fast_fn ke_chain, ke_chunks, ke_digest_rows, ke_row_keys;
ke_fast_fn ke_spell, ke_split, ke_last_words, ke_repeat_each;
ke_fast_fn ke_find_tokens;

PyObject *ke_pack_ints(PyObject *module, PyObject *sequence);
PyObject *ke_pack_buffer(PyObject *module, PyObject *args);
PyObject *ke_pack_json(PyObject *module, PyObject *source);
PyObject *ke_file_facts(PyObject *module, PyObject *args);
PyObject *ke_link_versions(PyObject *module, PyObject *args);
PyObject *ke_tuple_chain(PyObject *module, PyObject *args);
PyObject *ke_tuple_step(PyObject *module, PyObject *args);

#endif
