// The arithmetic of a reduction, compiled once per instruction set.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

namespace accel {

enum class Op { kSum, kMean, kMax, kMin };

// Combines bytes [begin, end) of `source_count` arrays in the canonical order and stores the
// result at the same offsets of every target. A target may be one of the sources. Pointers need no
// alignment. The caller holds a DefaultFloatMode.
using ReduceFn = void (*)(const char* const* sources, int source_count, char* const* targets,
                          int target_count, size_t begin, size_t end);

// Moves `cell` to `out`, then `in` to `cell`, touching each of the cell's cache lines once.
// Either of `in` and `out` may be null.
using TradeFn = void (*)(char* cell, const char* in, char* out, size_t bytes);

struct InstructionSet {
  const char* name;
  // `dtype` is torch's name for it. Null if there is no such kernel.
  ReduceFn (*find_reduce)(std::string_view dtype, Op op);
  TradeFn trade;
};

extern const InstructionSet kPortable;
#if defined(__x86_64__)
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

// What this processor can run, fastest first.
std::vector<const InstructionSet*> usable_instruction_sets();

}  // namespace accel
