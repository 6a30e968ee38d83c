/* The rows of an embedding prompt: their digests, and the extra keys that those become. */
#include "native.h"

/* Hashes each stretch of rows that are not skipped. Their digests go to their own places. */
static void hash_rows(const ke_kernel *kernel, PyObject *head, ke_windows rows, const char *skipped,
                      uint8_t *out) {
    for (size_t first = 0, end; first < rows.count; first = end + 1) {
        for (end = first; end < rows.count && !skipped[end];)
            end++;
        if (end > first)
            ke_hash_each(kernel, (const uint8_t *)PyBytes_AS_STRING(head), PyBytes_GET_SIZE(head),
                         (ke_windows){rows.data + first * rows.size, rows.size, rows.size,
                                      end - first},
                         out + first * KE_DIGEST);
    }
}

static PyObject *as_tuple(const uint8_t *digests, const char *skipped, Py_ssize_t count) {
    PyObject *rows = PyTuple_New(count);
    for (Py_ssize_t i = 0; rows && i < count; i++) {
        const char *digest = (const char *)digests + i * KE_DIGEST;
        PyObject *row =
            skipped[i] ? Py_NewRef(Py_None) : PyBytes_FromStringAndSize(digest, KE_DIGEST);
        if (row)
            PyTuple_SET_ITEM(rows, i, row);
        else
            Py_CLEAR(rows);
    }
    return rows;
}

PyObject *ke_digest_rows(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    const ke_kernel *kernel;
    Py_buffer data;
    if (!ke_has_arguments(given, 4) || !(kernel = ke_read_kernel(args[0])))
        return NULL;
    PyObject *head = args[1], *mask = args[3], *rows = NULL;
    if (!PyBytes_Check(head) || PyBytes_GET_SIZE(head) >= KE_BLOCK || !PyBytes_Check(mask))
        return PyErr_Format(PyExc_ValueError, "expected bytes, and a head shorter than a block");
    if (PyObject_GetBuffer(args[2], &data, PyBUF_SIMPLE) < 0)
        return NULL;
    Py_ssize_t count = PyBytes_GET_SIZE(mask), width = count ? data.len / count : 0;
    uint8_t *digests = NULL;
    if (width * count != data.len || (count && !width)) {
        PyErr_SetString(PyExc_ValueError, "the data is not a whole number of bytes for each row");
    } else if (!(digests = PyMem_Malloc((size_t)count * KE_DIGEST))) {
        PyErr_NoMemory();
    } else {
        PyThreadState *thread = data.len >= KE_RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
        hash_rows(kernel, head, (ke_windows){data.buf, width, width, count},
                  PyBytes_AS_STRING(mask), digests);
        if (thread)
            PyEval_RestoreThread(thread);
        rows = as_tuple(digests, PyBytes_AS_STRING(mask), count);
    }
    PyMem_Free(digests);
    PyBuffer_Release(&data);
    return rows;
}

/* kind(producer, enc(row), position, position + 1) */
static PyObject *row_key(PyTypeObject *kind, PyObject *producer, PyObject *row,
                         Py_ssize_t position) {
    char value[5 + KE_DIGEST] = {'b', KE_DIGEST};
    if (!PyBytes_Check(row) || PyBytes_GET_SIZE(row) != KE_DIGEST)
        return PyErr_Format(PyExc_ValueError, "a row must be a digest or None");
    memcpy(value + 5, PyBytes_AS_STRING(row), KE_DIGEST);
    PyObject *key = kind->tp_alloc(kind, 4);
    if (!key)
        return NULL;
    PyObject **parts = ((PyTupleObject *)key)->ob_item;
    parts[0] = Py_NewRef(producer);
    if (!(parts[1] = PyBytes_FromStringAndSize(value, sizeof value)) ||
        !(parts[2] = PyLong_FromSsize_t(position)) ||
        !(parts[3] = PyLong_FromSsize_t(position + 1)))
        Py_CLEAR(key);
    return key;
}

PyObject *ke_row_keys(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    if (!ke_has_arguments(given, 3))
        return NULL;
    PyTypeObject *kind = (PyTypeObject *)args[0];
    PyObject *producer = args[1], *rows = args[2];
    if (!PyType_Check(args[0]) || !PyType_IsSubtype(kind, &PyTuple_Type) ||
        !PyUnicode_Check(producer) || !PyTuple_Check(rows))
        return PyErr_Format(PyExc_TypeError, "expected a kind of tuple, a name and a tuple");
    PyObject *keys = PyList_New(0);
    for (Py_ssize_t i = 0; keys && i < PyTuple_GET_SIZE(rows); i++) {
        if (PyTuple_GET_ITEM(rows, i) == Py_None)
            continue;
        PyObject *key = row_key(kind, producer, PyTuple_GET_ITEM(rows, i), i);
        if (!key || PyList_Append(keys, key) < 0)
            Py_CLEAR(keys);
        Py_XDECREF(key);
    }
    return keys;
}
