/* The steps of SHA-256 on the x86 SHA extensions, for kernels that weave them into other work. */
#ifndef KEYENGINE_SHANI_H
#define KEYENGINE_SHANI_H

#include <immintrin.h>

#include "sha256.h"

#define SHANI_TARGET __attribute__((target("sha,sse4.1")))
#define SHANI_INLINE static inline __attribute__((always_inline)) SHANI_TARGET

/* The schedule of the block that pads 64 bytes, which ends every link without extras. */
extern uint32_t ke_link_padding[64];

/* The instructions hold the eight state words as (a, b, e, f) and (c, d, g, h), high to low. */
typedef struct {
    __m128i abef, cdgh;
} shani_state;

SHANI_INLINE shani_state shani_initial(void) {
    const uint32_t *h = ke_initial_state;
    return (shani_state){_mm_set_epi32(h[0], h[1], h[4], h[5]),
                         _mm_set_epi32(h[2], h[3], h[6], h[7])};
}

SHANI_INLINE shani_state shani_sum(shani_state x, shani_state y) {
    return (shani_state){_mm_add_epi32(x.abef, y.abef), _mm_add_epi32(x.cdgh, y.cdgh)};
}

SHANI_INLINE void shani_write(shani_state s, uint8_t *out) {
    const __m128i reverse = _mm_set_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m128i abcd = _mm_unpackhi_epi64(s.cdgh, s.abef), efgh = _mm_unpacklo_epi64(s.cdgh, s.abef);
    _mm_storeu_si128((__m128i *)out, _mm_shuffle_epi8(abcd, reverse));
    _mm_storeu_si128((__m128i *)(out + 16), _mm_shuffle_epi8(efgh, reverse));
}

SHANI_INLINE __m128i shani_read(const uint8_t *at) {
    const __m128i swap = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    return _mm_shuffle_epi8(_mm_loadu_si128((const __m128i *)at), swap);
}

/* The words for rounds 4q to 4q + 3, with their constants. `w` holds the last sixteen. */
SHANI_INLINE __m128i shani_words(__m128i w[4], int q) {
    if (q >= 4) {
        __m128i last = w[(q + 3) % 4];
        __m128i next = _mm_sha256msg1_epu32(w[q % 4], w[(q + 1) % 4]);
        next = _mm_add_epi32(next, _mm_alignr_epi8(last, w[(q + 2) % 4], 4));
        w[q % 4] = _mm_sha256msg2_epu32(next, last);
    }
    return _mm_add_epi32(w[q % 4], _mm_loadu_si128((const __m128i *)ke_round_constants + q));
}

SHANI_INLINE void shani_four_rounds(shani_state *s, __m128i words) {
    s->cdgh = _mm_sha256rnds2_epu32(s->cdgh, s->abef, words);
    s->abef = _mm_sha256rnds2_epu32(s->abef, s->cdgh, _mm_shuffle_epi32(words, 0x0e));
}

typedef struct {
    shani_state state, before_padding;
    __m128i w[4];
} shani_link;

enum { SHANI_LINK_STEPS = 32 };

/* One step of the next link. `step` is a constant, so the branches vanish. */
SHANI_INLINE void shani_link_step(shani_link *link, ke_links *links, int step) {
    if (step == 0)
        link->state = shani_initial();
    if (step < 4)
        link->w[step] = shani_read((step < 2 ? links->parent : links->next) + step % 2 * 16);
    if (step == 16)
        link->state = link->before_padding = shani_sum(link->state, shani_initial());
    shani_four_rounds(&link->state,
                      step < 16 ? shani_words(link->w, step)
                                : _mm_loadu_si128((const __m128i *)ke_link_padding + (step - 16)));
    if (step == SHANI_LINK_STEPS - 1) {
        shani_write(shani_sum(link->state, link->before_padding), links->next);
        ke_pass_link(links);
    }
}

#endif
