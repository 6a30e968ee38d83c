/* Cuts windows into batches of padded messages for a kernel, and links their leaves. */
#include "hashing.h"

#include <string.h>

/* Sixteen lanes cost the same however few are filled; interleaving wins until about half are. */
enum { FEW_MESSAGES = 9 };
/* Leaves this short take less time than their links, under which interleaving hides them. */
enum { SHORT_LEAF = 128 };

/* The messages head || window, in three runs: the block that the head starts, the blocks that lie
 * whole in the window, and the padded rest. The first and the last are copies. */
typedef struct {
    ke_windows windows;
    size_t head_size, in_first, rest_at, rest_size;
    ke_batch batch;
    uint8_t first[KE_LANES][KE_BLOCK], last[KE_LANES][2 * KE_BLOCK];
} messages;

static inline size_t least(size_t x, size_t y) { return x < y ? x : y; }

/* Writes all that is the same in every batch. */
static void prepare(messages *all, const uint8_t *head, size_t head_size, ke_windows windows) {
    size_t total = head_size + windows.size, last_blocks = 0;
    int has_first = head_size && total >= KE_BLOCK;
    all->windows = windows;
    all->head_size = head_size;
    all->in_first = has_first ? KE_BLOCK - head_size : 0;
    all->rest_size = least(total % KE_BLOCK, windows.size);
    all->rest_at = windows.size - all->rest_size;
    /* Messages that fill their blocks share one block of padding. */
    size_t last_stride = all->rest_size ? sizeof all->last[0] : 0;
    for (size_t i = 0; i < (last_stride ? least(windows.count, KE_LANES) : 1); i++) {
        last_blocks = ke_pad(total, all->last[i]);
        if (head_size && !has_first)
            memcpy(all->last[i], head, head_size);
    }
    for (size_t i = 0; has_first && i < least(windows.count, KE_LANES); i++)
        memcpy(all->first[i], head, head_size);
    all->batch.runs[0] = (ke_run){(uint8_t *)all->first, KE_BLOCK, (size_t)has_first};
    all->batch.runs[1] = (ke_run){NULL, windows.stride, (all->rest_at - all->in_first) / KE_BLOCK};
    all->batch.runs[2] = (ke_run){(uint8_t *)all->last, last_stride, last_blocks};
}

static inline const ke_batch *batch_from(messages *all, size_t first, size_t count) {
    const uint8_t *window = all->windows.data + first * all->windows.stride;
    size_t stride = all->windows.stride;
    size_t before_rest = all->in_first ? 0 : all->head_size;
    for (size_t i = 0; all->in_first && i < count; i++)
        memcpy(all->first[i] + all->head_size, window + i * stride, all->in_first);
    for (size_t i = 0; all->rest_size && i < count; i++)
        memcpy(all->last[i] + before_rest, window + i * stride + all->rest_at, all->rest_size);
    all->batch.runs[1].data = window + all->in_first;
    all->batch.count = count;
    return &all->batch;
}

/* Hashes as many messages from `first` on as suit the kernel, and returns how many. */
static inline size_t hash_some(const ke_kernel *kernel, messages *all, size_t first, uint8_t *out,
                               ke_links *links) {
    size_t left = all->windows.count - first, size = all->windows.size;
    int is_wide = !kernel->narrow || (kernel->wide && left > FEW_MESSAGES && size > SHORT_LEAF);
    /* Two leaves of a block have time for two links. Four messages make two pairs. */
    size_t ways = size <= KE_BLOCK || left == KE_WAYS + 1 ? 2 : KE_WAYS;
    size_t count = least(left, is_wide ? KE_LANES : ways);
    (is_wide ? kernel->wide : kernel->narrow)(batch_from(all, first, count),
                                              out + first * KE_DIGEST, links);
    return count;
}

void ke_hash_each(const ke_kernel *kernel, const uint8_t *head, size_t head_size,
                  ke_windows windows, uint8_t *out) {
    messages all;
    prepare(&all, head, head_size, windows);
    ke_links none = {0};
    for (size_t done = 0; done < windows.count;)
        done += hash_some(kernel, &all, done, out, &none);
}

static void link_alone(const ke_kernel *kernel, ke_links *links, const ke_extras *extras) {
    uint8_t first[KE_BLOCK], last[2 * KE_BLOCK];
    size_t whole = extras->size / KE_BLOCK;
    size_t last_blocks = ke_pad(KE_BLOCK + extras->size, last);
    memcpy(last, extras->data + whole * KE_BLOCK, extras->size % KE_BLOCK);
    memcpy(first, links->parent, KE_DIGEST);
    memcpy(first + KE_DIGEST, links->next, KE_DIGEST);
    ke_batch batch = {{{first, 0, 1}, {extras->data, 0, whole}, {last, 0, last_blocks}}, 1};
    kernel->digest(&batch, links->next);
    ke_pass_link(links);
}

void ke_hash_chain(const ke_kernel *kernel, const uint8_t *parent, ke_windows windows,
                   const ke_extras *extras, uint8_t *out) {
    const ke_extras none = {parent, 0, 0};
    messages all;
    prepare(&all, NULL, 0, windows);
    /* Each leaf waits in its key's place, and is linked while the next batch is hashed. */
    ke_links links = {parent, out, 0};
    size_t leaves = 0, linked = 0;
    while (linked < windows.count) {
        size_t ready = leaves;
        while (linked < ready && extras->window == linked) {
            link_alone(kernel, &links, extras++);
            linked++;
        }
        links.due = least(ready, extras->window) - linked;
        if (leaves < windows.count)
            leaves += hash_some(kernel, &all, leaves, out, &links);
        for (linked = (size_t)(links.next - out) / KE_DIGEST; linked < ready; linked++) {
            if (extras->window == linked)
                link_alone(kernel, &links, extras++);
            else if (kernel->link)
                kernel->link(&links);
            else
                link_alone(kernel, &links, &none);
        }
    }
}
