/* SHA-256 on Arm's SHA-2 instructions. One round instruction waits for the last, so independent
 * messages are interleaved to fill the gaps. */
#include "sha256.h"

#ifdef KE_ARM
#include <arm_neon.h>

#if defined(__ARM_FEATURE_SHA2) && defined(__clang__)
#define TARGET
#elif defined(__clang__)
#define TARGET __attribute__((target("sha2")))
#else
#define TARGET __attribute__((target("+crypto")))
#endif
#define INLINE static inline __attribute__((always_inline)) TARGET

typedef struct {
    uint32x4_t abcd, efgh;
} state;

/* One block of each of `ways` messages. `ways` is a constant, so the loops vanish. */
INLINE void compress(state *states, const uint8_t *block, size_t stride, int ways) {
    uint32x4_t w[KE_WAYS][4];
    state s[KE_WAYS];
    for (int m = 0; m < ways; m++)
        s[m] = states[m];
#pragma GCC unroll 16
    for (int q = 0; q < 16; q++) {
#pragma GCC unroll 4
        for (int m = 0; m < ways; m++) {
            uint32x4_t next;
            if (q < 4) {
                next = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(block + m * stride + 16 * q)));
            } else {
                next = vsha256su0q_u32(w[m][q % 4], w[m][(q + 1) % 4]);
                next = vsha256su1q_u32(next, w[m][(q + 2) % 4], w[m][(q + 3) % 4]);
            }
            w[m][q % 4] = next;
            next = vaddq_u32(next, vld1q_u32(ke_round_constants + 4 * q));
            state old = s[m];
            s[m].abcd = vsha256hq_u32(old.abcd, old.efgh, next);
            s[m].efgh = vsha256h2q_u32(old.efgh, old.abcd, next);
        }
    }
    for (int m = 0; m < ways; m++) {
        states[m].abcd = vaddq_u32(states[m].abcd, s[m].abcd);
        states[m].efgh = vaddq_u32(states[m].efgh, s[m].efgh);
    }
}

INLINE void interleaved(const ke_batch *batch, int ways, uint8_t *out) {
    state states[KE_WAYS];
    for (int m = 0; m < ways; m++)
        states[m] = (state){vld1q_u32(ke_initial_state), vld1q_u32(ke_initial_state + 4)};
    for (const ke_run *run = batch->runs; run < batch->runs + KE_RUNS; run++)
        for (size_t at = 0; at < run->blocks * KE_BLOCK; at += KE_BLOCK)
            compress(states, run->data + at, run->stride, ways);
    for (int m = 0; m < ways; m++, out += KE_DIGEST) {
        vst1q_u8(out, vrev32q_u8(vreinterpretq_u8_u32(states[m].abcd)));
        vst1q_u8(out + 16, vrev32q_u8(vreinterpretq_u8_u32(states[m].efgh)));
    }
}

TARGET void ke_digest_arm(const ke_batch *batch, uint8_t *out) { interleaved(batch, 1, out); }

TARGET void ke_batch_arm(const ke_batch *batch, uint8_t *out, ke_links *links) {
    (void)links;
    if (batch->count == 1)
        ke_digest_arm(batch, out);
    else if (batch->count == 2)
        interleaved(batch, 2, out);
    else
        interleaved(batch, KE_WAYS, out);
}
#endif
