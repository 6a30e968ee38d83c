/* Packs a buffer of integers. */
#include "pack.h"

#if defined(KE_X86) && defined(__GLIBC__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

/* Each loop returns the OR of all it read: one test afterwards lets the compiler vectorise. */
#define DEFINE_CONTIGUOUS(name, type)                                                              \
    WIDEST_VECTORS                                                                                 \
    static type name(const uint8_t *restrict in, Py_ssize_t count, uint8_t *restrict out) {        \
        type seen = 0;                                                                             \
        for (Py_ssize_t i = 0; i < count; i++) {                                                   \
            type token;                                                                            \
            memcpy(&token, in + i * sizeof token, sizeof token);                                   \
            seen |= token;                                                                         \
            store_token(out + 4 * i, (uint32_t)token);                                             \
        }                                                                                          \
        return seen;                                                                               \
    }
DEFINE_CONTIGUOUS(copy_32, uint32_t)
DEFINE_CONTIGUOUS(copy_64, uint64_t)

static uint64_t copy_any(const Py_buffer *view, Py_ssize_t stride, int big_endian, uint8_t *out) {
    uint64_t seen = 0;
    for (Py_ssize_t i = 0; i < view->len / view->itemsize; i++) {
        const uint8_t *item = (const uint8_t *)view->buf + i * stride;
        uint64_t token = 0;
        for (Py_ssize_t b = 0; b < view->itemsize; b++)
            token = token << 8 | item[big_endian ? b : view->itemsize - 1 - b];
        seen |= token;
        store_token(out + 4 * i, (uint32_t)token);
    }
    return seen;
}

PyObject *ke_pack_buffer(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *packed = NULL;
    int is_signed, big_endian;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "Opp", &source, &is_signed, &big_endian) ||
        PyObject_GetBuffer(source, &view, PyBUF_RECORDS_RO) < 0)
        return NULL;
    if (view.ndim != 1 || view.itemsize < 1 || view.itemsize > 8) {
        PyErr_SetString(PyExc_TypeError, "expected one dimension of items of 1 to 8 bytes");
        goto done;
    }
    Py_ssize_t width = view.itemsize, count = view.len / width;
    Py_ssize_t stride = view.strides ? view.strides[0] : width;
    packed = count <= PY_SSIZE_T_MAX / 4 ? PyBytes_FromStringAndSize(NULL, 4 * count)
                                         : PyErr_NoMemory();
    if (!packed)
        goto done;

    uint8_t *out = (uint8_t *)PyBytes_AS_STRING(packed);
    int plain = stride == width && big_endian == PY_BIG_ENDIAN;
    PyThreadState *thread = view.len >= KE_RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    uint64_t seen = plain && width == 4   ? copy_32(view.buf, count, out)
                    : plain && width == 8 ? copy_64(view.buf, count, out)
                                          : copy_any(&view, stride, big_endian, out);
    if (thread)
        PyEval_RestoreThread(thread);
    if (seen > UINT32_MAX || (is_signed && seen >> (8 * width - 1)))
        Py_SETREF(packed, Py_NewRef(Py_None));
done:
    PyBuffer_Release(&view);
    return packed;
}
