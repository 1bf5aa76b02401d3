// The interface of the reduction, copy and RMSNorm kernels, which are compiled once per instruction
// set.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

namespace accel {

enum class Op { kSum, kMean, kMax, kMin };

// Reduces bytes [begin, end) of `source_count` arrays in the canonical order (a pairwise tree,
// neighbours first), and stores the result at the same offsets of every target. A target may be one
// of the sources. Pointers need no alignment. The caller must hold a DefaultFloatMode.
using ReduceFn = void (*)(const char* const* sources, int source_count, char* const* targets,
                          int target_count, size_t begin, size_t end);

// Copies the shared buffer `cell` to `out`, then `in` to `cell`, in one pass over the cell's cache
// lines. If `in` or `out` is null, that copy is skipped.
using SwapCellFn = void (*)(char* cell, const char* in, char* out, size_t bytes);

// The arguments of a residual add and RMSNorm over contiguous rows of `width` elements. `total`
// holds the all-reduced sum, and `residual` is added to it in place unless null. `out` receives the
// RMSNorm of the result. A float8 `out` is first divided by `scale` and clamped to its range.
struct Norm {
  char* total;
  const char* residual;
  const char* weight;
  char* out;
  size_t rows, width;
  float eps, scale;
  bool rounds_first;  // also round to the input dtype before multiplying by the weight
};

// Normalises rows [first_row, end_row). The caller must hold a DefaultFloatMode.
using NormFn = void (*)(const Norm& norm, size_t first_row, size_t end_row);

struct InstructionSet {
  const char* name;
  // Returns the kernel for `dtype` (torch's name, such as "float32"), or null if there is none.
  ReduceFn (*find_reduce)(std::string_view dtype, Op op);
  SwapCellFn swap_cell;
  NormFn (*find_norm)(std::string_view dtype, std::string_view out_dtype);
};

extern const InstructionSet kPortable;
#if defined(__x86_64__)
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#endif

// Returns the instruction sets that this processor supports, fastest first.
std::vector<const InstructionSet*> usable_instruction_sets();

}  // namespace accel
