/* SHA-256 (FIPS 180-4) kernels. Nothing here touches Python, so all of it runs without the GIL. */
#ifndef KEYENGINE_SHA256_H
#define KEYENGINE_SHA256_H

#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define KE_X86 1
#endif

enum { KE_BLOCK = 64, KE_DIGEST = 32, KE_LANES = 16 };

extern const uint32_t ke_round_constants[64];
extern const uint32_t ke_initial_state[8];

/* Whole blocks of an already padded message. A message may lie in several runs. */
typedef struct {
    const uint8_t *data;
    size_t blocks;
} ke_run;

/* Hashes one message. */
typedef void ke_digest_fn(const ke_run *runs, int run_count, uint8_t *out);

/* Hashes `count` (at most KE_LANES) messages of `size` bytes, a multiple of 4, which start
 * `stride` bytes apart. */
typedef void ke_leaves_fn(const uint8_t *data, size_t stride, size_t size, size_t count,
                          uint8_t *out);

typedef struct {
    const char *name;
    ke_leaves_fn *leaves;
    ke_digest_fn *digest;
} ke_kernel;

/* Fills `out` with the kernels that this CPU runs, fastest first, and returns how many. */
enum { KE_MAX_KERNELS = 3 };
int ke_detect_kernels(ke_kernel out[KE_MAX_KERNELS]);

/* Writes the last `total % 64` bytes of a message and its padding; returns 1 or 2 blocks. */
size_t ke_pad(const uint8_t *rest, uint64_t total, uint8_t out[2 * KE_BLOCK]);

ke_digest_fn ke_digest_scalar;
#ifdef KE_X86
ke_digest_fn ke_digest_shani;
ke_leaves_fn ke_leaves_shani;
ke_leaves_fn ke_leaves_avx512;
#endif

#endif
