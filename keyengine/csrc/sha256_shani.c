/* SHA-256 on the x86 SHA extensions. One round instruction waits for the last, so independent
 * messages are interleaved to fill the gaps. */
#include "sha256.h"

#ifdef KE_X86
#include <immintrin.h>

#define TARGET __attribute__((target("sha,sse4.1")))
#define INLINE static inline __attribute__((always_inline)) TARGET

enum { WAYS = 2 };

/* The instructions hold the eight state words as (a, b, e, f) and (c, d, g, h), high to low. */
typedef struct {
    __m128i abef, cdgh;
} state;

INLINE state initial(void) {
    const uint32_t *h = ke_initial_state;
    return (state){_mm_set_epi32(h[0], h[1], h[4], h[5]), _mm_set_epi32(h[2], h[3], h[6], h[7])};
}

INLINE void write_digest(state s, uint8_t *out) {
    const __m128i reverse = _mm_set_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m128i abcd = _mm_unpackhi_epi64(s.cdgh, s.abef), efgh = _mm_unpacklo_epi64(s.cdgh, s.abef);
    _mm_storeu_si128((__m128i *)out, _mm_shuffle_epi8(abcd, reverse));
    _mm_storeu_si128((__m128i *)(out + 16), _mm_shuffle_epi8(efgh, reverse));
}

/* One block of each of `ways` messages. `ways` is a constant, so the loops vanish. */
INLINE void compress(state *states, const uint8_t *block, size_t stride, int ways) {
    const __m128i swap = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    __m128i w[WAYS][4];
    state s[WAYS];
    for (int m = 0; m < ways; m++)
        s[m] = states[m];
#pragma GCC unroll 16
    for (int q = 0; q < 16; q++) {
#pragma GCC unroll 4
        for (int m = 0; m < ways; m++) {
            __m128i next;
            if (q < 4) {
                next = _mm_loadu_si128((const __m128i *)(block + m * stride + 16 * q));
                next = _mm_shuffle_epi8(next, swap);
            } else {
                __m128i last = w[m][(q + 3) % 4];
                next = _mm_sha256msg1_epu32(w[m][q % 4], w[m][(q + 1) % 4]);
                next = _mm_add_epi32(next, _mm_alignr_epi8(last, w[m][(q + 2) % 4], 4));
                next = _mm_sha256msg2_epu32(next, last);
            }
            w[m][q % 4] = next;
            next = _mm_add_epi32(next, _mm_loadu_si128((const __m128i *)ke_round_constants + q));
            s[m].cdgh = _mm_sha256rnds2_epu32(s[m].cdgh, s[m].abef, next);
            s[m].abef = _mm_sha256rnds2_epu32(s[m].abef, s[m].cdgh, _mm_shuffle_epi32(next, 0x0e));
        }
    }
    for (int m = 0; m < ways; m++) {
        states[m].abef = _mm_add_epi32(states[m].abef, s[m].abef);
        states[m].cdgh = _mm_add_epi32(states[m].cdgh, s[m].cdgh);
    }
}

TARGET void ke_digest_shani(const ke_run *runs, int run_count, uint8_t *out) {
    state s = initial();
    for (int r = 0; r < run_count; r++)
        for (size_t b = 0; b < runs[r].blocks; b++)
            compress(&s, runs[r].data + b * KE_BLOCK, 0, 1);
    write_digest(s, out);
}

INLINE void interleaved(const uint8_t *data, size_t stride, size_t size, int ways, uint8_t *out) {
    size_t whole = size - size % KE_BLOCK, tail_blocks = 0;
    uint8_t tails[WAYS][2 * KE_BLOCK];
    state s[WAYS];
    for (int m = 0; m < ways; m++) {
        s[m] = initial();
        tail_blocks = ke_pad(data + m * stride + whole, size, tails[m]);
    }
    for (size_t at = 0; at < whole; at += KE_BLOCK)
        compress(s, data + at, stride, ways);
    for (size_t b = 0; b < tail_blocks; b++)
        compress(s, (const uint8_t *)tails + b * KE_BLOCK, sizeof tails[0], ways);
    for (int m = 0; m < ways; m++)
        write_digest(s[m], out + m * KE_DIGEST);
}

TARGET void ke_leaves_shani(const uint8_t *data, size_t stride, size_t size, size_t count,
                            uint8_t *out) {
    size_t i = 0;
    for (; i + WAYS <= count; i += WAYS)
        interleaved(data + i * stride, stride, size, WAYS, out + i * KE_DIGEST);
    for (; i < count; i++)
        interleaved(data + i * stride, stride, size, 1, out + i * KE_DIGEST);
}
#endif
