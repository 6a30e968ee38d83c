/* Which kernels this CPU runs, in which order of speed, and whether they hash as they should. */
#include <string.h>

#include "hashing.h"

/* Two batches of lanes and a few more, with a padding of their own, and one link with extras. */
enum { TRIAL_WINDOWS = 2 * KE_LANES + 5, TRIAL_SIZE = 3 * KE_BLOCK + 4, TRIAL_STRIDE = 4 };
enum { LONG_TRIAL_SIZE = 1024 };

static void trial(const ke_kernel *kernel, size_t size, uint8_t out[TRIAL_WINDOWS * KE_DIGEST]) {
    uint8_t data[TRIAL_WINDOWS * TRIAL_STRIDE + LONG_TRIAL_SIZE];
    for (size_t at = 0; at < sizeof data; at++)
        data[at] = (uint8_t)(at * at >> 2);
    const ke_extras extras[] = {{data, 70, TRIAL_WINDOWS - 2}, {NULL, 0, TRIAL_WINDOWS}};
    ke_hash_chain(kernel, data, (ke_windows){data, TRIAL_STRIDE, size, TRIAL_WINDOWS}, extras, out);
}

int ke_kernel_is_right(const ke_kernel *kernel) {
    const ke_kernel plain = {"", NULL, ke_batch_scalar, ke_digest_scalar, NULL};
    const size_t sizes[] = {KE_BLOCK, 3 * KE_BLOCK, TRIAL_SIZE};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        uint8_t expected[TRIAL_WINDOWS * KE_DIGEST], found[TRIAL_WINDOWS * KE_DIGEST];
        trial(&plain, sizes[i], expected);
        trial(kernel, sizes[i], found);
        if (memcmp(expected, found, sizeof found))
            return 0;
    }
    return 1;
}

#if defined(KE_X86)
#include <cpuid.h>
#include <time.h>

#include "shani.h"

static int64_t trial_nanoseconds(const ke_kernel *kernel) {
    uint8_t out[TRIAL_WINDOWS * KE_DIGEST];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    trial(kernel, LONG_TRIAL_SIZE, out);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (int64_t)(end.tv_sec - start.tv_sec) * 1000000000 + (end.tv_nsec - start.tv_nsec);
}

static int is_faster(const ke_kernel *kernel, const ke_kernel *other) {
    int64_t best = INT64_MAX, other_best = INT64_MAX;
    for (int round = 0; round < 8; round++) {
        int64_t took = trial_nanoseconds(kernel), other_took = trial_nanoseconds(other);
        best = took < best ? took : best;
        other_best = other_took < other_best ? other_took : other_best;
    }
    return best < other_best;
}

int ke_detect_kernels(ke_kernel out[KE_MAX_KERNELS]) {
    const ke_kernel overlapped = {"avx512+sha-ni+overlap", ke_batch_avx512_with_links,
                                  ke_batch_shani, ke_digest_shani, ke_link_shani};
    const ke_kernel in_turn = {"avx512+sha-ni", ke_batch_avx512, ke_batch_shani, ke_digest_shani,
                               ke_link_shani};
    uint8_t padding[2 * KE_BLOCK];
    ke_pad(KE_BLOCK, padding);
    ke_schedule(padding, ke_link_padding);

    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    /* The builtin also asks whether the OS saves the wide registers. */
    int avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    int shani = __builtin_cpu_supports("sse4.1") &&
                __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA);
    int found = 0;
    /* Intel's CPUs stall when SHA-NI follows wide registers. So do some of AMD's, which nothing
     * in CPUID tells from the rest: there the overlap comes first only if it proves faster. */
    if (avx512 && shani && __builtin_cpu_is("amd")) {
        int overlap_wins = is_faster(&overlapped, &in_turn);
        out[found++] = overlap_wins ? overlapped : in_turn;
        out[found++] = overlap_wins ? in_turn : overlapped;
    } else if (avx512 && shani) {
        out[found++] = in_turn;
    }
    if (avx512)
        out[found++] = (ke_kernel){"avx512", ke_batch_avx512, NULL, ke_digest_scalar, NULL};
    if (shani)
        out[found++] = (ke_kernel){"sha-ni", NULL, ke_batch_shani, ke_digest_shani, ke_link_shani};
    return found;
}

#elif defined(KE_ARM)
#ifdef __linux__
#include <sys/auxv.h>
enum { HAS_SHA2 = 1 << 6 }; /* HWCAP_SHA2, which not every C library names */
#endif

int ke_detect_kernels(ke_kernel out[KE_MAX_KERNELS]) {
#ifdef __linux__ /* every Arm Mac has the instructions */
    if (!(getauxval(AT_HWCAP) & HAS_SHA2))
        return 0;
#endif
    out[0] = (ke_kernel){"arm-sha2", NULL, ke_batch_arm, ke_digest_arm, NULL};
    return 1;
}

#else
int ke_detect_kernels(ke_kernel out[KE_MAX_KERNELS]) {
    (void)out;
    return 0;
}
#endif
