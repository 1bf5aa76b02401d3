#include "kernels.h"

namespace accel {

std::vector<const InstructionSet*> usable_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&kAvx512);
  }
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2")) sets.push_back(&kAvx2);
#endif
  sets.push_back(&kPortable);
  return sets;
}

}  // namespace accel
