/* Searches packed tokens. Unlike a search for bytes, it never stops between two tokens. */
#include "native.h"

enum { RUN = 64 };

static inline uint32_t word_at(const uint8_t *data, Py_ssize_t position) {
    uint32_t word;
    memcpy(&word, data + 4 * position, 4);
    return word;
}

/* It has no early exit, so the compiler vectorises it. */
static inline int run_holds(const uint8_t *data, uint32_t word) {
    int found = 0;
    for (int i = 0; i < RUN; i++)
        found |= word_at(data, i) == word ? -1 : 0;
    return found;
}

/* The first position in [at, stop) where `needle` starts, or -1. */
static Py_ssize_t search(const uint8_t *data, const uint8_t *needle, size_t size, Py_ssize_t at,
                         Py_ssize_t stop) {
    uint32_t first = word_at(needle, 0);
    while (at < stop) {
        while (stop - at >= RUN && !run_holds(data + 4 * at, first))
            at += RUN;
        for (Py_ssize_t until = Py_MIN(at + RUN, stop); at < until; at++)
            if (word_at(data, at) == first && !memcmp(data + 4 * at, needle, size))
                return at;
    }
    return -1;
}

PyObject *ke_find_tokens(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    Py_buffer data;
    char *needle;
    Py_ssize_t size, span[2];
    if (!ke_has_arguments(given, 4) || PyBytes_AsStringAndSize(args[1], &needle, &size) < 0 ||
        !ke_read_sizes(args + 2, 2, span))
        return NULL;
    if (size < 4 || size % 4 || span[0] < 0 || span[1] < 0)
        return PyErr_Format(PyExc_ValueError, "expected whole tokens, and no negative position");
    if (PyObject_GetBuffer(args[0], &data, PyBUF_SIMPLE) < 0)
        return NULL;
    Py_ssize_t stop = Py_MIN(span[1], data.len / 4) - size / 4 + 1;
    Py_ssize_t at = search(data.buf, (const uint8_t *)needle, (size_t)size, span[0], stop);
    PyBuffer_Release(&data);
    return at < 0 ? Py_NewRef(Py_None) : PyLong_FromSsize_t(at);
}
