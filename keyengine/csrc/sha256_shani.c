/* SHA-256 on the x86 SHA extensions. One round instruction waits for the last, so independent
 * messages, and a link of the chain, are interleaved to fill the gaps. */
#include "sha256.h"

#ifdef KE_X86
#include "shani.h"

uint32_t ke_link_padding[64];

/* One block of each of `ways` messages, and a whole link if `with_link`. Both are constants. */
SHANI_INLINE void compress(shani_state *states, const uint8_t *block, size_t stride, int ways,
                           int with_link, ke_links *links) {
    __m128i w[KE_WAYS][4];
    shani_state s[KE_WAYS];
    shani_link link;
    for (int m = 0; m < ways; m++)
        s[m] = states[m];
#pragma GCC unroll 16
    for (int q = 0; q < 16; q++) {
        if (with_link)
            shani_link_step(&link, links, 2 * q);
#pragma GCC unroll 4
        for (int m = 0; m < ways; m++) {
            if (q < 4)
                w[m][q] = shani_read(block + m * stride + 16 * q);
            shani_four_rounds(&s[m], shani_words(w[m], q));
            if (with_link && m == 0)
                shani_link_step(&link, links, 2 * q + 1);
        }
    }
    for (int m = 0; m < ways; m++)
        states[m] = shani_sum(states[m], s[m]);
}

SHANI_INLINE void interleaved(const ke_batch *batch, int ways, uint8_t *out, ke_links *links) {
    shani_state states[KE_WAYS];
    for (int m = 0; m < ways; m++)
        states[m] = shani_initial();
    for (const ke_run *run = batch->runs; run < batch->runs + KE_RUNS; run++) {
        size_t block = 0;
        /* Two loops, since the compiler would hoist and spill what two branches have in common. */
        for (; block < run->blocks && links && links->due; block++)
            compress(states, run->data + block * KE_BLOCK, run->stride, ways, 1, links);
        for (; block < run->blocks; block++)
            compress(states, run->data + block * KE_BLOCK, run->stride, ways, 0, links);
    }
    for (int m = 0; m < ways; m++)
        shani_write(states[m], out + m * KE_DIGEST);
}

SHANI_TARGET void ke_digest_shani(const ke_batch *batch, uint8_t *out) {
    interleaved(batch, 1, out, NULL);
}

SHANI_TARGET void ke_link_shani(ke_links *links) {
    shani_link link;
#pragma GCC unroll 32
    for (int step = 0; step < SHANI_LINK_STEPS; step++)
        shani_link_step(&link, links, step);
}

SHANI_TARGET void ke_batch_shani(const ke_batch *batch, uint8_t *out, ke_links *links) {
    if (batch->count == 1)
        interleaved(batch, 1, out, links);
    else if (batch->count == 2)
        interleaved(batch, 2, out, links);
    else
        interleaved(batch, KE_WAYS, out, links);
}
#endif
