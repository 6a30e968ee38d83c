/* LMCache's default chunk hash, hash((parent, tokens, ())), without building the tuples.
 * legacy/cpython_hash.py states the same function in Python. */
#include "native.h"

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

PyObject *ke_tuple_step(PyObject *Py_UNUSED(module), PyObject *args) {
    long long parent;
    const uint8_t *packed;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "Ly#", &parent, &packed, &size))
        return NULL;
    uint64_t tokens = PRIME_5;
    for (const uint8_t *at = packed; at < packed + size / 4 * 4; at += 4)
        tokens = absorb(tokens, at[0] | at[1] << 8 | at[2] << 16 | (uint64_t)at[3] << 24);

    long long reduced = parent % ((1LL << 61) - 1); /* keeps the sign, as an int's hash does */
    uint64_t state = absorb(PRIME_5, (uint64_t)(reduced == -1 ? -2 : reduced));
    state = absorb(absorb(state, finish(tokens, (uint64_t)size / 4)), finish(PRIME_5, 0));
    return PyLong_FromLongLong((long long)finish(state, 3));
}
