/* Sixteen SHA-256 messages at once: each 32-bit lane of a register belongs to one message. */
#include "sha256.h"

#ifdef KE_X86
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw")))
#define INLINE static inline __attribute__((always_inline)) TARGET

#define ADD _mm512_add_epi32
#define ROTATE _mm512_ror_epi32
#define XOR3(x, y, z) _mm512_ternarylogic_epi32(x, y, z, 0x96)
#define CHOOSE(x, y, z) _mm512_ternarylogic_epi32(x, y, z, 0xca)
#define MAJORITY(x, y, z) _mm512_ternarylogic_epi32(x, y, z, 0xe8)

INLINE __m512i swap_bytes(__m512i words) {
    const __m128i order = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
    return _mm512_shuffle_epi8(words, _mm512_broadcast_i32x4(order));
}

/* Four perfect shuffles of a 16 by 16 matrix make its transpose. */
INLINE void transpose(__m512i rows[16]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = ADD(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int pass = 0; pass < 4; pass++) {
        __m512i mixed[16];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            mixed[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++)
            rows[i] = mixed[i];
    }
}

INLINE void compress(__m512i state[8], __m512i w[16]) {
    __m512i a = state[0], b = state[1], c = state[2], d = state[3];
    __m512i e = state[4], f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 64
    for (int t = 0; t < 64; t++) {
        if (t >= 16) {
            __m512i far = w[(t + 1) % 16], near = w[(t + 14) % 16];
            far = XOR3(ROTATE(far, 7), ROTATE(far, 18), _mm512_srli_epi32(far, 3));
            near = XOR3(ROTATE(near, 17), ROTATE(near, 19), _mm512_srli_epi32(near, 10));
            w[t % 16] = ADD(ADD(w[t % 16], far), ADD(w[(t + 9) % 16], near));
        }
        __m512i low = ADD(h, ADD(w[t % 16], _mm512_set1_epi32((int)ke_round_constants[t])));
        low = ADD(ADD(low, CHOOSE(e, f, g)), XOR3(ROTATE(e, 6), ROTATE(e, 11), ROTATE(e, 25)));
        __m512i high = ADD(MAJORITY(a, b, c), XOR3(ROTATE(a, 2), ROTATE(a, 13), ROTATE(a, 22)));
        h = g, g = f, f = e, e = ADD(d, low);
        d = c, c = b, b = a, a = ADD(low, high);
    }
    const __m512i worked[8] = {a, b, c, d, e, f, g, h};
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++)
        state[i] = ADD(state[i], worked[i]);
}

TARGET void ke_leaves_avx512(const uint8_t *data, size_t stride, size_t size, size_t count,
                             uint8_t *out) {
    const uint8_t *messages[KE_LANES];
    /* Spare lanes hash the first message again, so no load leaves the input. */
    for (size_t lane = 0; lane < KE_LANES; lane++)
        messages[lane] = data + (lane < count ? lane * stride : 0);
    __m512i state[16];
    for (int i = 0; i < 16; i++)
        state[i] = _mm512_set1_epi32((int)ke_initial_state[i % 8]);

    size_t blocks = (size + 8) / KE_BLOCK + 1;
    for (size_t block = 0; block < blocks; block++) {
        size_t at = block * KE_BLOCK;
        __m512i w[16];
        if (at < size) {
            size_t words = (size - at) / 4;
            __mmask16 present = words >= 16 ? 0xffff : (__mmask16)((1u << words) - 1);
#pragma GCC unroll 16
            for (int lane = 0; lane < KE_LANES; lane++)
                w[lane] = swap_bytes(_mm512_maskz_loadu_epi32(present, messages[lane] + at));
            transpose(w);
        } else {
#pragma GCC unroll 16
            for (int t = 0; t < 16; t++)
                w[t] = _mm512_setzero_si512();
        }
        if (block == size / KE_BLOCK) {
            /* Constant indices keep w in registers. */
#pragma GCC unroll 16
            for (size_t t = 0; t < 16; t++)
                if (t == size % KE_BLOCK / 4)
                    w[t] = _mm512_set1_epi32(INT32_MIN);
        }
        if (block == blocks - 1) {
            w[14] = _mm512_set1_epi32((int)(uint32_t)(size >> 29));
            w[15] = _mm512_set1_epi32((int)(uint32_t)(size << 3));
        }
        compress(state, w);
    }

    transpose(state);
    for (size_t lane = 0; lane < count; lane++)
        _mm256_storeu_si256((__m256i *)(out + lane * KE_DIGEST),
                            _mm512_castsi512_si256(swap_bytes(state[lane])));
}
#endif
