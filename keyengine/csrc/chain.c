/* key = SHA-256(previous key || SHA-256(window) || extras), for evenly spaced windows. */
#include "native.h"

enum { TOKEN_BYTES = 4 };

static PyObject *digests_of(const ke_kernel *kernel, PyObject *parent, ke_windows windows,
                            const ke_extras *extras) {
    if (!PyBytes_Check(parent) || PyBytes_GET_SIZE(parent) != KE_DIGEST)
        return PyErr_Format(PyExc_ValueError, "the parent must be a digest");
    PyObject *digests = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)windows.count * KE_DIGEST);
    if (!digests || !windows.count)
        return digests;
    /* A link costs about as much as 256 bytes of leaves. */
    int is_long = windows.size + 256 >= KE_RELEASE_GIL_BYTES / windows.count;
    PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
    ke_hash_chain(kernel, (const uint8_t *)PyBytes_AS_STRING(parent), windows, extras,
                  (uint8_t *)PyBytes_AS_STRING(digests));
    if (thread)
        PyEval_RestoreThread(thread);
    return digests;
}

/* The tuples are immutable and the caller holds them, so the pointers outlive the GIL's release. */
static ke_extras *read_extras(PyObject *pairs, Py_ssize_t windows) {
    if (!PyTuple_Check(pairs))
        return (ke_extras *)PyErr_Format(PyExc_TypeError, "extras must be a tuple");
    Py_ssize_t count = PyTuple_GET_SIZE(pairs), last = -1;
    ke_extras *all = PyMem_New(ke_extras, count + 1);
    if (!all)
        return (ke_extras *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *pair = PyTuple_GET_ITEM(pairs, i), *bytes;
        Py_ssize_t window;
        if (!PyTuple_Check(pair) || !PyArg_ParseTuple(pair, "nS", &window, &bytes) ||
            window <= last || window >= windows) {
            PyErr_SetString(PyExc_ValueError, "extras must be (window, bytes) in rising order");
            PyMem_Free(all);
            return NULL;
        }
        last = window;
        all[i] = (ke_extras){(const uint8_t *)PyBytes_AS_STRING(bytes),
                             (size_t)PyBytes_GET_SIZE(bytes), (size_t)window};
    }
    all[count].window = (size_t)windows;
    return all;
}

PyObject *ke_chain(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    const ke_kernel *kernel;
    Py_ssize_t sizes[4];
    Py_buffer data;
    if (!ke_has_arguments(given, 8) || !(kernel = ke_read_kernel(args[0])) ||
        !ke_read_sizes(args + 3, 4, sizes) || PyObject_GetBuffer(args[2], &data, PyBUF_SIMPLE) < 0)
        return NULL;
    Py_ssize_t start = sizes[0], stride = sizes[1], size = sizes[2], count = sizes[3];
    PyObject *digests = NULL;
    ke_extras *extras = NULL;
    if (start > data.len || stride < TOKEN_BYTES || size < TOKEN_BYTES || size % TOKEN_BYTES ||
        count < 1 || size > data.len - start || count - 1 > (data.len - start - size) / stride) {
        PyErr_SetString(PyExc_ValueError, "windows outside the data");
    } else if ((extras = read_extras(args[7], count))) {
        ke_windows windows = {(const uint8_t *)data.buf + start, stride, size, count};
        digests = digests_of(kernel, args[1], windows, extras);
    }
    PyMem_Free(extras);
    PyBuffer_Release(&data);
    return digests;
}

PyObject *ke_chunks(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    const ke_kernel *kernel;
    Py_ssize_t sizes[2];
    Py_buffer data;
    if (!ke_has_arguments(given, 6) || !(kernel = ke_read_kernel(args[0])) ||
        !ke_read_sizes(args + 3, 2, sizes))
        return NULL;
    Py_ssize_t chunk_size = sizes[0], lookahead = sizes[1];
    if (!chunk_size)
        return PyErr_Format(PyExc_ValueError, "a chunk has at least one token");
    if (PyObject_GetBuffer(args[2], &data, PyBUF_SIMPLE) < 0)
        return NULL;
    Py_ssize_t count = Py_MAX(data.len / TOKEN_BYTES - lookahead, 0) / chunk_size;
    ke_windows windows = {data.buf, (size_t)chunk_size * TOKEN_BYTES,
                          ((size_t)chunk_size + (size_t)lookahead) * TOKEN_BYTES, count};
    ke_extras *extras = ke_bind(args[5], chunk_size, lookahead, count);
    PyObject *digests = extras ? digests_of(kernel, args[1], windows, extras) : NULL;
    PyMem_Free(extras);
    PyBuffer_Release(&data);
    return digests;
}
