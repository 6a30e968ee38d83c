/* What is made of digests that lie back to back: texts, lists and carrier tokens. */
#include "native.h"

typedef struct {
    const uint8_t *data;
    Py_ssize_t size, count;
} digests;

/* The first two arguments of each function here. */
static int read_digests(PyObject *const *args, digests *out) {
    if (!ke_read_sizes(args + 1, 1, &out->size))
        return 0;
    if (!PyBytes_Check(args[0]) || out->size < 8 || out->size > KE_DIGEST ||
        PyBytes_GET_SIZE(args[0]) % out->size) {
        PyErr_SetString(PyExc_ValueError, "expected bytes that hold digests of 8 to 32 bytes");
        return 0;
    }
    out->data = (const uint8_t *)PyBytes_AS_STRING(args[0]);
    out->count = PyBytes_GET_SIZE(args[0]) / out->size;
    return 1;
}

typedef PyObject *item_fn(const uint8_t *digest, Py_ssize_t size, const void *context);

static inline PyObject *list_of(digests all, item_fn *make, const void *context) {
    PyObject *list = PyList_New(all.count);
    for (Py_ssize_t i = 0; list && i < all.count; i++) {
        PyObject *item = make(all.data + i * all.size, all.size, context);
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

/* Arithmetic and not a table, so that the compiler does sixteen at a time. */
static inline uint8_t hex_digit(uint8_t half) {
    return half + '0' + (half > 9 ? 'a' - '9' - 1 : 0);
}

static inline void to_hex(const uint8_t *restrict digest, Py_ssize_t size, uint8_t *restrict out) {
    for (Py_ssize_t i = 0; i < size; i++) {
        out[2 * i] = hex_digit(digest[i] >> 4);
        out[2 * i + 1] = hex_digit(digest[i] & 15);
    }
}

typedef struct {
    const uint8_t *before, *after;
    Py_ssize_t before_size, after_size;
    int as_number;
} spelling;

static PyObject *text_of(const uint8_t *digest, Py_ssize_t size, const void *context) {
    const spelling *how = context;
    Py_ssize_t zeros = 0;
    while (how->as_number && zeros < 2 * size - 1 && !(digest[zeros / 2] >> (zeros % 2 ? 0 : 4)))
        zeros++;
    Py_ssize_t digits = 2 * size - zeros;
    PyObject *text = PyUnicode_New(how->before_size + digits + how->after_size, 127);
    if (!text)
        return NULL;
    uint8_t *at = PyUnicode_1BYTE_DATA(text), hex[2 * KE_DIGEST];
    memcpy(at, how->before, how->before_size);
    at += how->before_size;
    if (digits == sizeof hex) {
        to_hex(digest, KE_DIGEST, at);
    } else {
        to_hex(digest, size, hex);
        memcpy(at, hex + zeros, digits);
    }
    if (how->after_size)
        memcpy(at + digits, how->after, how->after_size);
    return text;
}

PyObject *ke_spell(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    digests all;
    if (!ke_has_arguments(given, 5) || !read_digests(args, &all))
        return NULL;
    spelling how = {.as_number = args[4] == Py_True};
    if (!(how.before = (const uint8_t *)PyUnicode_AsUTF8AndSize(args[2], &how.before_size)) ||
        !(how.after = (const uint8_t *)PyUnicode_AsUTF8AndSize(args[3], &how.after_size)))
        return NULL;
    if (!PyUnicode_IS_ASCII(args[2]) || !PyUnicode_IS_ASCII(args[3]))
        return PyErr_Format(PyExc_ValueError, "expected ASCII around the digests");
    return list_of(all, text_of, &how);
}

static PyObject *bytes_of(const uint8_t *digest, Py_ssize_t size, const void *Py_UNUSED(context)) {
    return PyBytes_FromStringAndSize((const char *)digest, size);
}

PyObject *ke_split(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    digests all;
    if (!ke_has_arguments(given, 2) || !read_digests(args, &all))
        return NULL;
    return list_of(all, bytes_of, NULL);
}

static PyObject *last_word(const uint8_t *digest, Py_ssize_t size, const void *Py_UNUSED(context)) {
    uint64_t high = ke_big_endian_word(digest + size - 8);
    return PyLong_FromUnsignedLongLong(high << 32 | ke_big_endian_word(digest + size - 4));
}

PyObject *ke_last_words(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    digests all;
    if (!ke_has_arguments(given, 2) || !read_digests(args, &all))
        return NULL;
    return list_of(all, last_word, NULL);
}

PyObject *ke_repeat_each(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t given) {
    digests all;
    Py_ssize_t length;
    if (!ke_has_arguments(given, 3) || !read_digests(args, &all) ||
        !ke_read_sizes(args + 2, 1, &length))
        return NULL;
    if (all.count && length > PY_SSIZE_T_MAX / all.count)
        return PyErr_NoMemory();
    PyObject *repeated = PyBytes_FromStringAndSize(NULL, all.count * length);
    for (Py_ssize_t i = 0; repeated && i < all.count; i++) {
        char *out = PyBytes_AS_STRING(repeated) + i * length;
        memcpy(out, all.data + i * all.size, Py_MIN(all.size, length));
        for (Py_ssize_t filled = all.size; filled < length; filled *= 2)
            memcpy(out + filled, out, Py_MIN(filled, length - filled));
    }
    return repeated;
}
