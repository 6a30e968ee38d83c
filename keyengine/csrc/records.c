/* Binds extra keys to chunks, as docs/spec.md defines it and schema/v2.py does in Python. */
#include "native.h"

enum { HEAD_BYTES = 5, INTEGER_BYTES = 9, NULL_BYTES = 1, OPEN = -1 };

/* An extra key. Its record is enc([producer, value, offset, length]). */
typedef struct {
    const char *producer, *value;
    Py_ssize_t producer_size, value_size, start, end;
} extra_key;

static int read_key(PyObject *key, extra_key *out) {
    if (!PyTuple_Check(key) || PyTuple_GET_SIZE(key) != 4 ||
        !PyUnicode_Check(PyTuple_GET_ITEM(key, 0)) || !PyBytes_Check(PyTuple_GET_ITEM(key, 1))) {
        PyErr_SetString(PyExc_TypeError, "an extra key must be (str, bytes, start, end)");
        return 0;
    }
    PyObject **parts = PySequence_Fast_ITEMS(key);
    out->value = PyBytes_AS_STRING(parts[1]);
    out->value_size = PyBytes_GET_SIZE(parts[1]);
    out->end = OPEN;
    return (out->producer = PyUnicode_AsUTF8AndSize(parts[0], &out->producer_size)) &&
           ke_read_sizes(parts + 2, 1, &out->start) &&
           (parts[3] == Py_None || ke_read_sizes(parts + 3, 1, &out->end));
}

static inline uint8_t *put_tagged(uint8_t *at, char tag, uint64_t number, int width) {
    *at++ = (uint8_t)tag;
    for (int i = 0; i < width; i++)
        *at++ = (uint8_t)(number >> (8 * i));
    return at;
}

static inline uint8_t *put(uint8_t *at, const void *bytes, size_t size) {
    return (uint8_t *)memcpy(at, bytes, size) + size;
}

static size_t encoded_size(const extra_key *key) {
    size_t length_bytes = key->end == OPEN ? NULL_BYTES : INTEGER_BYTES;
    return 2 * HEAD_BYTES + key->producer_size + key->value_size + INTEGER_BYTES + length_bytes;
}

/* The key starts in its chunk or in the lookahead, so the offset is never negative. */
static uint8_t *encode(const extra_key *key, Py_ssize_t chunk_start, uint8_t *at) {
    at = put_tagged(at, 'l', 4, 4);
    at = put_tagged(at, 's', (uint64_t)key->producer_size, 4);
    at = put(at, key->producer, (size_t)key->producer_size);
    at = put(at, key->value, (size_t)key->value_size);
    at = put_tagged(at, 'i', (uint64_t)(key->start - chunk_start), 8);
    return key->end == OPEN ? put_tagged(at, 'n', 0, 0)
                            : put_tagged(at, 'i', (uint64_t)(key->end - key->start), 8);
}

static int by_chunk_then_bytes(const void *first, const void *second) {
    const ke_extras *x = first, *y = second;
    if (x->window != y->window)
        return x->window < y->window ? -1 : 1;
    int order = memcmp(x->data, y->data, Py_MIN(x->size, y->size));
    return order ? order : (x->size > y->size) - (x->size < y->size);
}

/* Turns sorted records into one entry for each chunk, whose bytes go to `at`. */
static ke_extras *join(ke_extras *all, size_t count, uint8_t *at) {
    ke_extras *next = all;
    for (size_t i = 0; i < count; i++) {
        const ke_extras one = all[i];
        if (next == all || next[-1].window != one.window)
            *next++ = (ke_extras){at, 0, one.window};
        next[-1].size += one.size;
        at = put(at, one.data, one.size);
    }
    return next;
}

ke_extras *ke_bind(PyObject *keys, Py_ssize_t chunk_size, Py_ssize_t lookahead, Py_ssize_t count) {
    if (!PyList_Check(keys) && !PyTuple_Check(keys))
        return (ke_extras *)PyErr_Format(PyExc_TypeError, "extra keys must be a list or a tuple");
    /* No Python code runs from here on, so the list cannot change under us. */
    Py_ssize_t key_count = PySequence_Fast_GET_SIZE(keys);
    PyObject **items = PySequence_Fast_ITEMS(keys);
    extra_key key;
    size_t bytes = 0, bound = 0;
    for (Py_ssize_t i = 0; i < key_count; i++) {
        if (!read_key(items[i], &key))
            return NULL;
        bytes += encoded_size(&key);
    }
    /* The entries, the records in the keys' order, and the records in the chunks' order. */
    ke_extras *all = PyMem_Malloc((key_count + 1) * sizeof *all + 2 * bytes);
    if (!all)
        return (ke_extras *)PyErr_NoMemory();
    uint8_t *at = (uint8_t *)(all + key_count + 1);
    for (Py_ssize_t i = 0; i < key_count; i++) {
        read_key(items[i], &key);
        Py_ssize_t chunk = Py_MAX(key.start - lookahead, 0) / chunk_size;
        if (chunk < count) {
            all[bound++] = (ke_extras){at, encoded_size(&key), (size_t)chunk};
            at = encode(&key, chunk * chunk_size, at);
        }
    }
    if (bound > 1)
        qsort(all, bound, sizeof *all, by_chunk_then_bytes);
    join(all, bound, at)->window = (size_t)count;
    return all;
}
