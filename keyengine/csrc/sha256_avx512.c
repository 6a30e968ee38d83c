/* Sixteen SHA-256 messages at once: each 32-bit lane of a register belongs to one message. */
#include "sha256.h"

#ifdef KE_X86
#include "shani.h"

/* The tests define these two themselves, to run this file on an emulation of the intrinsics. */
#ifndef TARGET
#define TARGET __attribute__((target("avx512f,avx512bw,sha")))
#define PIN(value) __asm__("" : "+v"(value))
#endif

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

/* A sum that the compiler may not regroup. */
INLINE __m512i pinned(__m512i sum) {
    PIN(sum);
    return sum;
}

/* One block in each lane, and a whole link if the constant `with_link` is set. */
INLINE void compress(__m512i state[8], __m512i w[16], int with_link, ke_links *links) {
    __m512i a = state[0], b = state[1], c = state[2], d = state[3];
    __m512i e = state[4], f = state[5], g = state[6], h = state[7];
    shani_link link;
#pragma GCC unroll 64
    for (int t = 0; t < 64; t++) {
        if (t >= 16) {
            __m512i far = w[(t + 1) % 16], near = w[(t + 14) % 16];
            far = XOR3(ROTATE(far, 7), ROTATE(far, 18), _mm512_srli_epi32(far, 3));
            near = XOR3(ROTATE(near, 17), ROTATE(near, 19), _mm512_srli_epi32(near, 10));
            w[t % 16] = ADD(pinned(ADD(ADD(w[t % 16], far), w[(t + 9) % 16])), near);
        }
        /* A round waits for the last one's e and a. What is known sooner is added first, and the
         * new a is taken from the new e, so that each is three instructions from its old value. */
        __m512i word = ADD(w[t % 16], _mm512_set1_epi32((int)ke_round_constants[t]));
        __m512i new_e = pinned(ADD(pinned(ADD(h, word)), d));
        new_e = pinned(ADD(new_e, CHOOSE(e, f, g)));
        new_e = pinned(ADD(new_e, XOR3(ROTATE(e, 6), ROTATE(e, 11), ROTATE(e, 25))));
        __m512i new_a = pinned(_mm512_sub_epi32(new_e, d));
        new_a = pinned(ADD(new_a, MAJORITY(a, b, c)));
        new_a = pinned(ADD(new_a, XOR3(ROTATE(a, 2), ROTATE(a, 13), ROTATE(a, 22))));
        h = g, g = f, f = e, e = new_e;
        d = c, c = b, b = a, a = new_a;
        if (with_link && t % 2)
            shani_link_step(&link, links, t / 2);
    }
    const __m512i worked[8] = {a, b, c, d, e, f, g, h};
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++)
        state[i] = ADD(state[i], worked[i]);
}

INLINE void read_block(const uint8_t *block, size_t stride, size_t count, __m512i w[16]) {
    if (!stride) {
#pragma GCC unroll 16
        for (int t = 0; t < 16; t++)
            w[t] = _mm512_set1_epi32((int)ke_big_endian_word(block + 4 * t));
        return;
    }
    /* Spare lanes hash the first message again, so no load leaves the input. */
#pragma GCC unroll 16
    for (size_t lane = 0; lane < KE_LANES; lane++)
        w[lane] = swap_bytes(_mm512_loadu_si512(block + (lane < count ? lane * stride : 0)));
    transpose(w);
}

INLINE void in_lanes(const ke_batch *batch, uint8_t *out, int with_links, ke_links *links) {
    __m512i state[16];
    for (int i = 0; i < 16; i++)
        state[i] = _mm512_set1_epi32((int)ke_initial_state[i % 8]);
    for (const ke_run *run = batch->runs; run < batch->runs + KE_RUNS; run++) {
        __m512i w[16];
        size_t block = 0;
        /* Two loops, since the compiler would hoist and spill what two branches have in common. */
        for (; block < run->blocks && with_links && links->due; block++) {
            read_block(run->data + block * KE_BLOCK, run->stride, batch->count, w);
            compress(state, w, 1, links);
        }
        for (; block < run->blocks; block++) {
            read_block(run->data + block * KE_BLOCK, run->stride, batch->count, w);
            compress(state, w, 0, links);
        }
    }
    transpose(state);
    for (size_t lane = 0; lane < batch->count; lane++)
        _mm256_storeu_si256((__m256i *)(out + lane * KE_DIGEST),
                            _mm512_castsi512_si256(swap_bytes(state[lane])));
}

/* Holds no SHA-NI instruction. */
TARGET void ke_batch_avx512(const ke_batch *batch, uint8_t *out, ke_links *links) {
    in_lanes(batch, out, 0, links);
}

/* Many times slower on a CPU that stalls when SHA-NI follows wide registers. */
TARGET void ke_batch_avx512_with_links(const ke_batch *batch, uint8_t *out, ke_links *links) {
    in_lanes(batch, out, 1, links);
}
#endif
