/* key = SHA-256(previous key || SHA-256(window) || extras), for evenly spaced windows. */
#include "native.h"

typedef struct {
    const uint8_t *data;
    size_t size;
    Py_ssize_t window;
} extras;

typedef struct {
    const ke_kernel *kernel;
    const uint8_t *parent, *data;
    size_t stride, size, count;
    const extras *next_extras; /* ordered by window, ended by window -1 */
} job;

static void run_chain(job work, uint8_t *out) {
    uint8_t leaves[KE_LANES * KE_DIGEST], link[KE_BLOCK];
    uint8_t bare_padding[2 * KE_BLOCK], tail[2 * KE_BLOCK];
    ke_pad(NULL, KE_BLOCK, bare_padding);
    memcpy(link, work.parent, KE_DIGEST);
    for (size_t i = 0; i < work.count; i++) {
        if (i % KE_LANES == 0)
            work.kernel->leaves(work.data + i * work.stride, work.stride, work.size,
                                Py_MIN(work.count - i, (size_t)KE_LANES), leaves);
        memcpy(link + KE_DIGEST, leaves + i % KE_LANES * KE_DIGEST, KE_DIGEST);
        ke_run runs[3] = {{link, 1}, {bare_padding, 1}};
        int run_count = 2;
        if (work.next_extras->window == (Py_ssize_t)i) {
            const extras *own = work.next_extras++;
            size_t whole = own->size / KE_BLOCK;
            size_t padded = ke_pad(own->data + whole * KE_BLOCK, KE_BLOCK + own->size, tail);
            runs[1] = (ke_run){own->data, whole};
            runs[run_count++] = (ke_run){tail, padded};
        }
        work.kernel->digest(runs, run_count, link);
        memcpy(out + i * KE_DIGEST, link, KE_DIGEST);
    }
}

/* The tuples are immutable and the caller holds them, so the pointers outlive the GIL's release. */
static extras *read_extras(PyObject *pairs, Py_ssize_t windows) {
    Py_ssize_t count = PyTuple_GET_SIZE(pairs), last = -1;
    extras *all = PyMem_New(extras, count + 1);
    if (!all)
        return (extras *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *pair = PyTuple_GET_ITEM(pairs, i), *bytes;
        if (!PyTuple_Check(pair) || !PyArg_ParseTuple(pair, "nS", &all[i].window, &bytes) ||
            all[i].window <= last || all[i].window >= windows) {
            PyErr_SetString(PyExc_ValueError, "extras must be (window, bytes) in rising order");
            PyMem_Free(all);
            return NULL;
        }
        last = all[i].window;
        all[i].data = (const uint8_t *)PyBytes_AS_STRING(bytes);
        all[i].size = (size_t)PyBytes_GET_SIZE(bytes);
    }
    all[count].window = -1;
    return all;
}

PyObject *ke_chain(PyObject *Py_UNUSED(module), PyObject *args) {
    int kernel;
    Py_buffer data;
    Py_ssize_t start, stride, size, count;
    PyObject *parent, *pairs, *digests = NULL;
    extras *all = NULL;
    if (!PyArg_ParseTuple(args, "iSy*nnnnO!", &kernel, &parent, &data, &start, &stride, &size,
                          &count, &PyTuple_Type, &pairs))
        return NULL;
    if (kernel < 0 || kernel >= ke_kernel_count || PyBytes_GET_SIZE(parent) != KE_DIGEST ||
        start < 0 || start > data.len || stride < 4 || size < 4 || size % 4 || count < 1 ||
        size > data.len - start || count - 1 > (data.len - start - size) / stride) {
        PyErr_SetString(PyExc_ValueError, "no such kernel, or windows outside the data");
        goto done;
    }
    if (!(all = read_extras(pairs, count)) ||
        !(digests = PyBytes_FromStringAndSize(NULL, count * KE_DIGEST)))
        goto done;

    job work = {&ke_kernels[kernel], (const uint8_t *)PyBytes_AS_STRING(parent),
                (const uint8_t *)data.buf + start, (size_t)stride, (size_t)size, (size_t)count,
                all};
    /* A link costs about as much as a kibibyte of leaves. */
    int is_long = size + 1024 >= KE_RELEASE_GIL_BYTES / count;
    PyThreadState *thread = is_long ? PyEval_SaveThread() : NULL;
    run_chain(work, (uint8_t *)PyBytes_AS_STRING(digests));
    if (thread)
        PyEval_RestoreThread(thread);
done:
    PyMem_Free(all);
    PyBuffer_Release(&data);
    return digests;
}
