/* Constants, padding and the plain C compression. */
#include "sha256.h"

#include <string.h>

const uint32_t ke_round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

const uint32_t ke_initial_state[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};

size_t ke_pad(uint64_t total, uint8_t out[2 * KE_BLOCK]) {
    size_t used = total % KE_BLOCK;
    size_t blocks = used < KE_BLOCK - 8 ? 1 : 2;
    /* In halves, since compilers clear 128 bytes with a string instruction that starts slowly. */
    memset(out, 0, KE_BLOCK);
    if (blocks == 2)
        memset(out + KE_BLOCK, 0, KE_BLOCK);
    out[used] = 0x80;
    for (int i = 0; i < 8; i++)
        out[blocks * KE_BLOCK - 1 - i] = (uint8_t)((total * 8) >> (8 * i));
    return blocks;
}

static inline uint32_t rotate(uint32_t x, int by) { return x >> by | x << (32 - by); }

void ke_schedule(const uint8_t *block, uint32_t words[64]) {
    for (int t = 0; t < 16; t++)
        words[t] = ke_big_endian_word(block + 4 * t);
    for (int t = 16; t < 64; t++) {
        uint32_t far = words[t - 15], near = words[t - 2];
        words[t] = words[t - 16] + words[t - 7] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) +
                   (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    for (int t = 0; t < 64; t++)
        words[t] += ke_round_constants[t];
}

static void compress(uint32_t state[8], const uint8_t *block) {
    uint32_t words[64];
    ke_schedule(block, words);
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
    for (int t = 0; t < 64; t++) {
        uint32_t low = h + words[t] + (g ^ (e & (f ^ g))) +
                       (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25));
        uint32_t high = (b ^ ((a ^ b) & (b ^ c))) + (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22));
        h = g, g = f, f = e, e = d + low;
        d = c, c = b, b = a, a = low + high;
    }
    const uint32_t worked[8] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; i++)
        state[i] += worked[i];
}

static void digest_of(const ke_batch *batch, size_t message, uint8_t *out) {
    uint32_t state[8];
    memcpy(state, ke_initial_state, sizeof state);
    for (const ke_run *run = batch->runs; run < batch->runs + KE_RUNS; run++)
        for (size_t block = 0; block < run->blocks; block++)
            compress(state, run->data + message * run->stride + block * KE_BLOCK);
    for (int i = 0; i < KE_DIGEST; i++)
        out[i] = (uint8_t)(state[i / 4] >> (24 - 8 * (i % 4)));
}

/* Links the chain on CPUs that have AVX-512 but no SHA-NI. */
void ke_digest_scalar(const ke_batch *batch, uint8_t *out) { digest_of(batch, 0, out); }

/* Slower than hashlib. It only judges the other kernels. */
void ke_batch_scalar(const ke_batch *batch, uint8_t *out, ke_links *links) {
    (void)links;
    for (size_t message = 0; message < batch->count; message++)
        digest_of(batch, message, out + message * KE_DIGEST);
}
