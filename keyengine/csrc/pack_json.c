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
    if (view.len < 2 || view.len > PY_SSIZE_T_MAX / 4 ||
        *text != '[' || text[view.len - 1] != ']') {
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
