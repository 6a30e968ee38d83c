/* Packs the text of a JSON array. */
#include "pack.h"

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

/* The `count` numbers from `at` to `end`, which is a comma or the closing bracket. */
typedef struct {
    const uint8_t *at, *end;
    Py_ssize_t count;
    uint8_t *out;
} numbers;

static numbers numbers_between(const uint8_t *at, const uint8_t *end) {
    return (numbers){at, end, 1 + count_commas(at, end), NULL};
}

static inline int pack_short_number(numbers *left) {
    uint32_t token = 0;
    int used = left->end - left->at >= 8 ? short_number(left->at, &token) : 0;
    if (UNLIKELY(!used))
        return 0;
    store_token(left->out, token);
    left->out += 4;
    left->count--;
    left->at += used;
    if (*left->at == ' ')
        left->at++;
    return 1;
}

static int pack_any_number(numbers *left) {
    const uint8_t *first = skip_blanks(left->at, left->end), *at = first;
    uint64_t token = 0;
    /* The end is no digit, so this needs no other bound. */
    while ((uint8_t)(*at - '0') < 10)
        token = token * 10 + (uint8_t)(*at++ - '0');
    Py_ssize_t digits = at - first;
    if (!digits || digits > 10 || token > UINT32_MAX || (digits > 1 && *first == '0'))
        return 0;
    store_token(left->out, (uint32_t)token);
    left->out += 4;
    at = skip_blanks(at, left->end);
    if (!--left->count)
        return at == left->end;
    left->at = skip_blanks(at + 1, left->end);
    return *at == ',';
}

/* A number's place follows from the one before, so two runs at once keep the CPU busier. */
static int pack_runs(numbers first, numbers second) {
    while (first.count && second.count) {
        numbers one = first, other = second; /* copies that can stay in registers */
        while (pack_short_number(&one) && pack_short_number(&other))
            ;
        first = one;
        second = other;
        if (!pack_any_number(&first) || !pack_any_number(&second))
            return 0;
    }
    for (numbers *left = first.count ? &first : &second; left->count;)
        if (!pack_short_number(left) && !pack_any_number(left))
            return 0;
    return 1;
}

/* `at` follows the opening bracket, and `end` is the closing one. */
static PyObject *pack_array(const uint8_t *at, const uint8_t *end) {
    if (skip_blanks(at, end) == end)
        return PyBytes_FromStringAndSize(NULL, 0);
    const uint8_t *middle = at + (end - at) / 2;
    const uint8_t *comma = memchr(middle, ',', (size_t)(end - middle));
    numbers first = numbers_between(at, comma ? comma : end);
    numbers second = comma ? numbers_between(comma + 1, end) : (numbers){end, end, 0, NULL};
    PyObject *packed = PyBytes_FromStringAndSize(NULL, 4 * (first.count + second.count));
    if (!packed)
        return NULL;
    first.out = (uint8_t *)PyBytes_AS_STRING(packed);
    second.out = first.out + 4 * first.count;
    if (!pack_runs(first, second))
        Py_SETREF(packed, Py_NewRef(Py_None));
    return packed;
}

PyObject *ke_pack_json(PyObject *Py_UNUSED(module), PyObject *source) {
    Py_buffer view;
    if (PyObject_GetBuffer(source, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    const uint8_t *text = view.buf;
    int is_array = view.len >= 2 && view.len <= PY_SSIZE_T_MAX / 4 && *text == '[' &&
                   text[view.len - 1] == ']';
    PyObject *packed = is_array ? pack_array(text + 1, text + view.len - 1) : Py_NewRef(Py_None);
    PyBuffer_Release(&view);
    return packed;
}
