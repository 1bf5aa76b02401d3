#include "kernels.h"

namespace accel {

std::vector<const InstructionSet*> usable_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&kAvx512);
  }
  // The AVX2 kernels also need F16C. Older compilers cannot test for it, but every processor with
  // AVX2 has it.
  if (__builtin_cpu_supports("avx2")) sets.push_back(&kAvx2);
#endif
  sets.push_back(&kPortable);
  return sets;
}

}  // namespace accel
