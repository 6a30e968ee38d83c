/* What keys need of SHA-256, on any kernel. Nothing here touches Python. */
#ifndef KEYENGINE_HASHING_H
#define KEYENGINE_HASHING_H

#include "sha256.h"

/* `count` stretches of `size` bytes, which start `stride` bytes apart. */
typedef struct {
    const uint8_t *data;
    size_t stride, size, count;
} ke_windows;

/* The bytes that a window's link takes after the leaf. */
typedef struct {
    const uint8_t *data;
    size_t size, window;
} ke_extras;

/* Fills `out` with the kernels that this CPU runs, fastest first, and returns how many. */
enum { KE_MAX_KERNELS = 4 };
int ke_detect_kernels(ke_kernel out[KE_MAX_KERNELS]);

/* Whether a kernel gives the digests that plain C gives, on a few inputs. */
int ke_kernel_is_right(const ke_kernel *kernel);

/* SHA-256(head || window) for each window. The head is shorter than a block. */
void ke_hash_each(const ke_kernel *kernel, const uint8_t *head, size_t head_size,
                  ke_windows windows, uint8_t *out);

/* key = SHA-256(previous key || SHA-256(window) || extras), for each window. `extras` rise by
 * window, and end with one for window `windows.count`, which does not exist. */
void ke_hash_chain(const ke_kernel *kernel, const uint8_t *parent, ke_windows windows,
                   const ke_extras *extras, uint8_t *out);

#endif
