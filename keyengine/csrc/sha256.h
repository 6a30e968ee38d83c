/* SHA-256 (FIPS 180-4) kernels. Nothing here touches Python, so all of it runs without the GIL. */
#ifndef KEYENGINE_SHA256_H
#define KEYENGINE_SHA256_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define KE_X86 1
#endif

/* Before release 16, Clang declares the SHA-2 intrinsics only if the whole build may use them. */
#if defined(__AARCH64EL__) && (defined(__linux__) || defined(__APPLE__)) &&                        \
    (defined(__ARM_FEATURE_SHA2) || !defined(__clang__) || __clang_major__ >= 16)
#define KE_ARM 1
#endif

enum { KE_BLOCK = 64, KE_DIGEST = 32, KE_LANES = 16, KE_WAYS = 3, KE_RUNS = 3 };

extern const uint32_t ke_round_constants[64];
extern const uint32_t ke_initial_state[8];

/* Whole blocks of padded messages. Each message's lie `stride` bytes after the one's before. */
typedef struct {
    const uint8_t *data;
    size_t stride, blocks;
} ke_run;

/* `count` messages of one length, each made of its blocks in every run. */
typedef struct {
    ke_run runs[KE_RUNS];
    size_t count;
} ke_batch;

/* Links that have no extras. Each turns the leaf at `next` into SHA-256(parent || leaf). */
typedef struct {
    const uint8_t *parent;
    uint8_t *next;
    size_t due;
} ke_links;

static inline void ke_pass_link(ke_links *links) {
    links->parent = links->next;
    links->next += KE_DIGEST;
    links->due--;
}

/* Hashes the first message of a batch. `out` may lie inside of it. */
typedef void ke_digest_fn(const ke_batch *batch, uint8_t *out);

/* Makes the next link. */
typedef void ke_link_fn(ke_links *links);

/* Hashes a batch. A link mostly waits for itself, so some that are due may be made on the way. */
typedef void ke_batch_fn(const ke_batch *batch, uint8_t *out, ke_links *links);

typedef struct {
    const char *name;
    ke_batch_fn *wide;   /* for up to KE_LANES messages, or NULL */
    ke_batch_fn *narrow; /* for up to KE_WAYS messages, or NULL */
    ke_digest_fn *digest;
    ke_link_fn *link; /* quicker than `digest`, or NULL */
} ke_kernel;

/* Writes the padding of a message, after room for its last `total % 64` bytes; returns how many
 * blocks the two fill. */
size_t ke_pad(uint64_t total, uint8_t out[2 * KE_BLOCK]);

/* The 64 words that a block adds to the rounds, with the round constants. */
void ke_schedule(const uint8_t *block, uint32_t words[64]);

static inline uint32_t ke_big_endian_word(const uint8_t *at) {
    return (uint32_t)at[0] << 24 | at[1] << 16 | at[2] << 8 | at[3];
}

ke_digest_fn ke_digest_scalar;
ke_batch_fn ke_batch_scalar;
#ifdef KE_X86
ke_digest_fn ke_digest_shani;
ke_link_fn ke_link_shani;
ke_batch_fn ke_batch_shani, ke_batch_avx512, ke_batch_avx512_with_links;
#endif
#ifdef KE_ARM
ke_digest_fn ke_digest_arm;
ke_batch_fn ke_batch_arm;
#endif

#endif
