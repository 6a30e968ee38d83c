/* LMCache's default chunk hash, hash((parent, tokens, ())), without building the tuples.
 * legacy/cpython_hash.py states the same function in Python. */
#include "native.h"

enum { LANES = 4 };
static const uint64_t PRIME_1 = 11400714785074694791ULL, PRIME_2 = 14029467366897019727ULL,
                      PRIME_5 = 2870177450012600261ULL;

static inline uint64_t absorb(uint64_t state, uint64_t item_hash) {
    state += item_hash * PRIME_2;
    return (state << 31 | state >> 33) * PRIME_1;
}

static inline uint64_t finish(uint64_t state, uint64_t length) {
    state += length ^ PRIME_5 ^ 3527539;
    return state == UINT64_MAX ? 1546275796 : state;
}

static inline uint64_t token_at(const uint8_t *at) {
    return at[0] | at[1] << 8 | at[2] << 16 | (uint64_t)at[3] << 24;
}

/* The hashes of `lanes` tuples of `length` tokens, which lie back to back. None waits for another. */
static inline void hash_tokens(const uint8_t *packed, Py_ssize_t length, int lanes, uint64_t *out) {
    uint64_t states[LANES] = {PRIME_5, PRIME_5, PRIME_5, PRIME_5};
    for (Py_ssize_t at = 0; at < length; at++)
        for (int lane = 0; lane < lanes; lane++)
            states[lane] = absorb(states[lane], token_at(packed + 4 * (lane * length + at)));
    for (int lane = 0; lane < lanes; lane++)
        out[lane] = finish(states[lane], (uint64_t)length);
}

static long long hash_chunk(long long parent, uint64_t tokens) {
    long long reduced = parent % ((1LL << 61) - 1); /* keeps the sign, as an int's hash does */
    uint64_t state = absorb(PRIME_5, (uint64_t)(reduced == -1 ? -2 : reduced));
    return (long long)finish(absorb(absorb(state, tokens), finish(PRIME_5, 0)), 3);
}

PyObject *ke_tuple_step(PyObject *Py_UNUSED(module), PyObject *args) {
    long long parent;
    const uint8_t *packed;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "Ly#", &parent, &packed, &size))
        return NULL;
    uint64_t tokens;
    hash_tokens(packed, size / 4, 1, &tokens);
    return PyLong_FromLongLong(hash_chunk(parent, tokens));
}

PyObject *ke_tuple_chain(PyObject *Py_UNUSED(module), PyObject *args) {
    long long parent;
    const uint8_t *packed;
    Py_ssize_t size, chunk_size, count;
    if (!PyArg_ParseTuple(args, "Ly#nn", &parent, &packed, &size, &chunk_size, &count))
        return NULL;
    Py_ssize_t left = size / 4;
    if (chunk_size < 1 || count < 0 || count > left / chunk_size + (left % chunk_size > 0))
        return PyErr_Format(PyExc_ValueError, "the tokens do not fill %zd chunks", count);
    PyObject *hashes = PyList_New(count);
    for (Py_ssize_t done = 0; hashes && done < count;) {
        uint64_t tokens[LANES];
        Py_ssize_t length = left < chunk_size ? left : chunk_size;
        int lanes = count - done >= LANES && left / chunk_size >= LANES ? LANES : 1;
        if (lanes == LANES) /* a constant, so that the states stay in registers */
            hash_tokens(packed, length, LANES, tokens);
        else
            hash_tokens(packed, length, 1, tokens);
        for (int lane = 0; hashes && lane < lanes; lane++) {
            PyObject *hash = PyLong_FromLongLong(parent = hash_chunk(parent, tokens[lane]));
            if (hash)
                PyList_SET_ITEM(hashes, done++, hash);
            else
                Py_CLEAR(hashes);
        }
        packed += 4 * lanes * length;
        left -= lanes * length;
    }
    return hashes;
}
