/* Token ids to uint32 little-endian. Whatever does not fit gives None, and Python says why. */
#include "native.h"

#ifdef __GNUC__
#define UNLIKELY(condition) __builtin_expect(condition, 0)
#else
#define UNLIKELY(condition) (condition)
#endif

static inline void store_token(uint8_t *out, uint32_t token) {
#if PY_LITTLE_ENDIAN
    memcpy(out, &token, 4);
#else
    for (int i = 0; i < 4; i++)
        out[i] = (uint8_t)(token >> (8 * i));
#endif
}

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

static inline const uint8_t *skip_blanks(const uint8_t *at, const uint8_t *end) {
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    return at;
}

/* Reads a number of 1 to 7 digits and the comma after it from 8 bytes, with no loop. Gives the
 * bytes used, or 0 if they hold anything else. */
static inline int short_number(const uint8_t *at, uint32_t *token) {
#if PY_LITTLE_ENDIAN && defined(__GNUC__)
    uint64_t word;
    memcpy(&word, at, 8);
    word ^= 0x3030303030303030;
    /* A carry starts only at a byte that is no digit, so the first such byte is marked rightly. */
    uint64_t others = (word | (word + 0x7676767676767676)) & 0x8080808080808080;
    int digits = others ? __builtin_ctzll(others) / 8 : 0;
    if (!digits || at[digits] != ',' || (digits > 1 && *at == '0'))
        return 0;
    word <<= 8 * (8 - digits);
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF;
    *token = (uint32_t)(word * 10000 + (word >> 32));
    return digits + 1;
#else
    return 0;
#endif
}

static Py_ssize_t count_commas(const uint8_t *at, const uint8_t *end) {
    Py_ssize_t count = 0;
    /* A sum of one byte lets the compiler use whole vectors. */
    for (; end - at >= 128; at += 128) {
        uint8_t in_block = 0;
        for (int i = 0; i < 128; i++)
            in_block += at[i] == ',';
        count += in_block;
    }
    for (; at < end; at++)
        count += *at == ',';
    return count;
}

/* Reads the `count` numbers between the brackets, where `end` is the closing one. */
static int pack_numbers(const uint8_t *at, const uint8_t *end, Py_ssize_t count, uint8_t *out) {
    for (Py_ssize_t i = 0; i < count; i++) {
        uint32_t small = 0;
        int used = end - at >= 8 && i + 1 < count ? short_number(at, &small) : 0;
        if (used) {
            store_token(out + 4 * i, small);
            at = skip_blanks(at + used, end);
            continue;
        }
        const uint8_t *first = at = skip_blanks(at, end);
        uint64_t token = 0;
        /* The closing bracket ends a run of digits, so this needs no other bound. */
        while ((uint8_t)(*at - '0') < 10)
            token = token * 10 + (uint8_t)(*at++ - '0');
        Py_ssize_t digits = at - first;
        if (UNLIKELY(!digits || digits > 10 || token > UINT32_MAX || (digits > 1 && *first == '0')))
            return 0;
        store_token(out + 4 * i, (uint32_t)token);
        at = skip_blanks(at, end);
        if (UNLIKELY(i + 1 < count ? *at++ != ',' : at != end))
            return 0;
    }
    return 1;
}

PyObject *ke_pack_json(PyObject *Py_UNUSED(module), PyObject *source) {
    Py_buffer view;
    if (PyObject_GetBuffer(source, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    const uint8_t *text = view.buf;
    PyObject *packed;
    if (view.len < 2 || view.len > PY_SSIZE_T_MAX / 4 || *text != '[' || text[view.len - 1] != ']') {
        packed = Py_NewRef(Py_None);
    } else {
        const uint8_t *end = text + view.len - 1;
        Py_ssize_t count = (skip_blanks(text + 1, end) != end) + count_commas(text, end);
        packed = PyBytes_FromStringAndSize(NULL, 4 * count);
        if (packed && !pack_numbers(text + 1, end, count, (uint8_t *)PyBytes_AS_STRING(packed)))
            Py_SETREF(packed, Py_NewRef(Py_None));
    }
    PyBuffer_Release(&view);
    return packed;
}
