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

// Contiguous rows of `width` elements. `total` has a sum, to which `residual` is added unless it is
// null. `out` gets the RMSNorm of that, divided by `scale` and saturated if it is a float8.
struct Norm {
  char* total;
  const char* residual;
  const char* weight;
  char* out;
  size_t rows, width;
  float eps, scale;
  bool rounds_first;  // before the weight, as well as after it
};

// For rows [first_row, end_row). The caller holds a DefaultFloatMode.
using NormFn = void (*)(const Norm& norm, size_t first_row, size_t end_row);

struct InstructionSet {
  const char* name;
  // `dtype` is torch's name for it. Null if there is no such kernel.
  ReduceFn (*find_reduce)(std::string_view dtype, Op op);
  TradeFn trade;
  NormFn (*find_norm)(std::string_view dtype, std::string_view out_dtype);
};

extern const InstructionSet kPortable;
#if defined(__x86_64__)
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

// What this processor can run, fastest first.
std::vector<const InstructionSet*> usable_instruction_sets();

}  // namespace accel
