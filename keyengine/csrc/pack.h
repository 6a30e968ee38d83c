/* Token ids to uint32 little-endian. Whatever does not fit gives None, and Python says why. */
#ifndef KEYENGINE_PACK_H
#define KEYENGINE_PACK_H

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

#endif
