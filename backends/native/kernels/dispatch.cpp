// Finds out which builds of the kernels this processor can run.
#include <vector>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace runner {

extern const Kernels portable, avx2, avx512bw, avx512, neon, neon_dot;

const Kernels* const* supported_kernels() {
  static const auto found = [] {
    std::vector<const Kernels*> builds;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) builds.push_back(&avx512);
      builds.push_back(&avx512bw);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) builds.push_back(&avx2);
#elif defined(__aarch64__)
#if defined(__APPLE__)
    builds.push_back(&neon_dot);
#elif defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) builds.push_back(&neon_dot);
#endif
    builds.push_back(&neon);
#endif
    builds.push_back(&portable);
    builds.push_back(nullptr);
    return builds;
  }();
  return found.data();
}

}  // namespace runner
