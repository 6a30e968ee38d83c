/* Put before the kernels' source, this makes any x86 CPU pass for one of AMD's with AVX-512, whose
 * instructions SIMDe emulates. */
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE /* or the unrolled rounds take minutes to compile */
#include <simde/x86/avx512.h>

#define TARGET __attribute__((target("sha,sse4.1")))
#define PIN(value) ((void)0)
#define __builtin_cpu_supports(feature) 1
#define __builtin_cpu_is(maker) 1
