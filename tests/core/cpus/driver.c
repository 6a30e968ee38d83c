/* Serves the kernels on standard input and output, where no Python can load them.
 *
 * It prints the kernels' names on one line. A job is six 64-bit numbers (kernel, whether it is a
 * chain, stride, size, count, number of extras), the parent or the head, the data, and each extra's
 * window and bytes. Bytes follow their length. The answer is the digests. */
#include <stdio.h>
#include <stdlib.h>

#include "hashing.h"

static size_t read_number(void) {
    uint64_t number;
    if (fread(&number, sizeof number, 1, stdin) != 1)
        exit(0);
    return number;
}

/* No slack, so that a sanitizer sees a read past the end. */
static uint8_t *read_bytes(size_t *size) {
    *size = read_number();
    uint8_t *bytes = malloc(*size);
    if (fread(bytes, 1, *size, stdin) != *size)
        exit(1);
    return bytes;
}

static void serve(const ke_kernel *kernel) {
    int is_chain = (int)read_number();
    ke_windows windows;
    windows.stride = read_number();
    windows.size = read_number();
    windows.count = read_number();
    size_t extra_count = read_number(), head_size, data_size;
    uint8_t *head = read_bytes(&head_size), *out = malloc(windows.count * KE_DIGEST);
    windows.data = read_bytes(&data_size);
    ke_extras *extras = malloc((extra_count + 1) * sizeof *extras);
    for (size_t i = 0; i < extra_count; i++) {
        extras[i].window = read_number();
        extras[i].data = read_bytes(&extras[i].size);
    }
    extras[extra_count].window = windows.count;
    if (is_chain)
        ke_hash_chain(kernel, head, windows, extras, out);
    else
        ke_hash_each(kernel, head, head_size, windows, out);
    fwrite(out, KE_DIGEST, windows.count, stdout);
    for (size_t i = 0; i < extra_count; i++)
        free((void *)extras[i].data);
    free(extras);
    free((void *)windows.data);
    free(out);
    free(head);
}

static void wrong_in_the_last_lane(const ke_batch *batch, uint8_t *out, ke_links *links) {
    ke_batch_scalar(batch, out, links);
    if (batch->count == KE_LANES)
        out[KE_LANES * KE_DIGEST - 1] ^= 1;
}

int main(void) {
    ke_kernel kernels[KE_MAX_KERNELS + 1];
    int count = ke_detect_kernels(kernels);
    kernels[count++] = (ke_kernel){"planted", wrong_in_the_last_lane, ke_batch_scalar,
                                   ke_digest_scalar, NULL};
    for (int i = 0; i < count; i++)
        printf("%s%s ", kernels[i].name, ke_kernel_is_right(&kernels[i]) ? "" : ":wrong");
    puts("");
    for (;;) {
        fflush(stdout);
        serve(&kernels[read_number()]);
    }
}
