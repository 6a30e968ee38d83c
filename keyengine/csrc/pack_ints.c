/* Packs a list or a tuple of ints. */
#include "pack.h"

/* The value of an exact int; anything out of range comes back above UINT32_MAX. */
static inline uint64_t int_value(PyObject *number) {
#if PY_VERSION_HEX >= 0x030C0000
    if (PyUnstable_Long_IsCompact((PyLongObject *)number))
        return (uint64_t)PyUnstable_Long_CompactValue((PyLongObject *)number);
#else
    if (!UNLIKELY(Py_SIZE(number) != 1))
        return ((PyLongObject *)number)->ob_digit[0];
#endif
    int overflow;
    return (uint64_t)PyLong_AsLongLongAndOverflow(number, &overflow);
}

static inline int pack_items(PyObject **items, Py_ssize_t count, uint8_t *out) {
#pragma GCC unroll 4
    for (Py_ssize_t i = 0; i < count; i++) {
        if (UNLIKELY(!PyLong_CheckExact(items[i])))
            return 0;
        uint64_t token = int_value(items[i]);
        if (UNLIKELY(token > UINT32_MAX))
            return 0;
        store_token(out + 4 * i, (uint32_t)token);
    }
    return 1;
}

enum { GROUP = 8 };

/* It reads an int's fields, so it is kept to the releases whose layout is known. */
#if defined(KE_X86) && PYLONG_BITS_IN_DIGIT == 30 && PY_VERSION_HEX < 0x030F0000
#include <emmintrin.h>

#if PY_VERSION_HEX >= 0x030C0000
enum { DIGIT_AT = offsetof(PyLongObject, long_value.ob_digit), ONE_DIGIT = 8, IMMORTAL = 4 };
#else
enum { DIGIT_AT = offsetof(PyLongObject, ob_digit), ONE_DIGIT = 1, IMMORTAL = 0 };
#endif

/* Packs a group if all are positive ints of one digit. Loads bound this loop, so one load takes an
 * int's size and first digit, which every int has: the words (unused, size, size, digit). */
static inline int pack_small_ints(PyObject **items, uint8_t *out) {
    __m128i ints[GROUP], differences = _mm_setzero_si128();
#pragma GCC unroll 8
    for (int i = 0; i < GROUP; i++) {
        if (UNLIKELY(!PyLong_CheckExact(items[i])))
            return 0;
        ints[i] = _mm_loadu_si128((const __m128i *)((const char *)items[i] + DIGIT_AT - 12));
        differences |= ints[i] ^ _mm_setr_epi32(0, ONE_DIGIT, 0, 0);
    }
#pragma GCC unroll 2
    for (int i = 0; i < GROUP; i += 4)
        _mm_storeu_si128((__m128i *)(out + 4 * i),
                         _mm_unpackhi_epi64(_mm_unpackhi_epi32(ints[i], ints[i + 1]),
                                            _mm_unpackhi_epi32(ints[i + 2], ints[i + 3])));
    return !(_mm_cvtsi128_si64(_mm_srli_si128(differences, 4)) & ~(int64_t)IMMORTAL);
}
#else
#define pack_small_ints(items, out) 0
#endif

static int pack_all(PyObject **items, Py_ssize_t count, uint8_t *out) {
    Py_ssize_t at = 0;
    for (; at + GROUP <= count; at += GROUP)
        if (UNLIKELY(!pack_small_ints(items + at, out + 4 * at)) &&
            !pack_items(items + at, GROUP, out + 4 * at))
            return 0;
    return pack_items(items + at, count - at, out + 4 * at);
}

PyObject *ke_pack_ints(PyObject *Py_UNUSED(module), PyObject *sequence) {
    if (!PyList_Check(sequence) && !PyTuple_Check(sequence))
        return PyErr_Format(PyExc_TypeError, "expected a list or a tuple");
    Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence);
    PyObject *packed = PyBytes_FromStringAndSize(NULL, 4 * count);
    if (!packed)
        return NULL;
    /* No Python code runs from here on, so the list cannot change under us. */
    PyObject **items = PySequence_Fast_ITEMS(sequence);
    uint8_t *out = (uint8_t *)PyBytes_AS_STRING(packed);
    if (count && !pack_all(items, count, out))
        Py_SETREF(packed, Py_NewRef(Py_None));
    return packed;
}
