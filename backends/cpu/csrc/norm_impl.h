// The NormFn kernels of kernels.h. Part of reduce_impl.h.
//
// Which partial sum an element's square goes to does not depend on the vectors' width, so every
// instruction set gives the same bits.
#pragma once

#include <cstring>

#include "formats_impl.h"
#include "kernels.h"

namespace accel {
namespace {

constexpr size_t kLanes = kVectorBytes / sizeof(float);
constexpr size_t kPartials = 64;

template <class Code>
struct CodesOf {
  typedef Code Type __attribute__((vector_size(kLanes * sizeof(Code))));
};

// Between codes and 32-bit lanes that hold one each. GCC's own conversions go in halves.
template <class Codes>
ACCEL_INLINE Bits spread(Codes codes) {
#if ACCEL_VECTOR_BYTES == 32
  if constexpr (sizeof codes == 16) return (Bits)_mm256_cvtepu16_epi32((__m128i)codes);
#elif ACCEL_VECTOR_BYTES == 64
  if constexpr (sizeof codes == 32) return (Bits)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)codes);
#endif
  return __builtin_convertvector(codes, Bits);
}

template <class Codes>
ACCEL_INLINE Codes pack(Bits lanes) {
#if ACCEL_VECTOR_BYTES == 32
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)lanes),
                                          _mm256_extracti128_si256((__m256i)lanes, 1));
  if constexpr (sizeof(Codes) == 16) return (Codes)halves;
  if constexpr (sizeof(Codes) == 8) return (Codes)_mm_packus_epi16(halves, halves)[0];
#elif ACCEL_VECTOR_BYTES == 64
  if constexpr (sizeof(Codes) == 32) return (Codes)_mm512_maskz_cvtepi32_epi16(-1, (__m512i)lanes);
  if constexpr (sizeof(Codes) == 16) return (Codes)_mm512_maskz_cvtepi32_epi8(-1, (__m512i)lanes);
#endif
  return __builtin_convertvector(lanes, Codes);
}

// How a vector of codes becomes kParts vectors of floats, and back. Each lane has kParts
// neighbouring elements. `rounded` goes there and back.
template <class Format, class Code, int kCount = 1>
struct Narrow {
  static constexpr int kParts = kCount;
  using Codes = typename CodesOf<Code>::Type;
  static ACCEL_INLINE Floats widen(Codes codes, int) { return Format::widen(spread(codes), 0); }
  static ACCEL_INLINE Floats rounded(Floats x) { return Format::widen(Format::round(x), 0); }
  static ACCEL_INLINE Codes narrow(const Floats* parts) {
    Bits lanes = Format::round(parts[0]);
    if constexpr (kParts == 2) lanes |= Format::round(parts[1]) << 8;
    return pack<Codes>(lanes);
  }
};

// The next two leave a NaN's payload as it is, and `tidy` sees to the few rows that have one.
struct RowOfFloat32 {
  static constexpr int kParts = 1;
  using Codes = Floats;
  static ACCEL_INLINE Floats widen(Codes codes, int) { return codes; }
  static ACCEL_INLINE Floats rounded(Floats x) { return x; }
  static ACCEL_INLINE Codes narrow(const Floats* parts) { return parts[0]; }
};

struct RowOfBFloat16 {
  static constexpr int kParts = 2;
  using Codes = Bits;
  static ACCEL_INLINE Floats widen(Codes codes, int part) { return BFloat16::widen(codes, part); }
  // Every NaN here has a bfloat16's payload or the processor's own, so nothing carries into it.
  static ACCEL_INLINE Floats rounded(Floats x) { return widen(BFloat16::round_number((Bits)x), 1); }
  static ACCEL_INLINE Codes narrow(const Floats* parts) {
    return BFloat16::round_number((Bits)parts[0]) >> 16 | (Bits)rounded(parts[1]);
  }
};

#if ACCEL_VECTOR_BYTES == 16
using RowOfFloat16 = Narrow<Float16, uint16_t>;
#else
struct RowOfFloat16 {
  static constexpr int kParts = 1;
  using Codes = CodesOf<uint16_t>::Type;
#if ACCEL_VECTOR_BYTES == 32
  static ACCEL_INLINE Floats widen(Codes codes, int) { return _mm256_cvtph_ps((__m128i)codes); }
  static ACCEL_INLINE Codes narrow(const Floats* parts) {
    return (Codes)_mm256_cvtps_ph(one_nan(parts[0]), Float16::kToNearest);
  }
#else
  static ACCEL_INLINE Floats widen(Codes codes, int) {
    return _mm512_maskz_cvtph_ps(Float16::kAll, (__m256i)codes);
  }
  static ACCEL_INLINE Codes narrow(const Floats* parts) {
    return (Codes)_mm512_maskz_cvtps_ph(Float16::kAll, one_nan(parts[0]), Float16::kToNearest);
  }
#endif
  static ACCEL_INLINE Floats rounded(Floats x) { return widen(narrow(&x), 0); }
};
#endif

// With as many elements in a vector as `Row` has.
template <class Row, int kMantissa, int kBias, Top kTop, int kLargest>
struct RowOfFloat8 : Narrow<SmallFloat<8, kMantissa, kBias, kTop>,
                            std::conditional_t<Row::kParts == 2, uint16_t, uint8_t>, Row::kParts> {
  // A NaN fails both comparisons, and stays.
  static ACCEL_INLINE Floats clamp(Floats x) {
    const Floats most = Floats{} + static_cast<float>(kLargest);
    const Floats capped = x > most ? most : x;
    return capped < -most ? -most : capped;
  }
};

template <class Row>
constexpr size_t kStep = kLanes* Row::kParts;
template <class Row>
constexpr size_t kItemBytes = sizeof(typename Row::Codes) / kStep<Row>;

// Elements beyond `count` are zero.
template <class Row>
ACCEL_INLINE typename Row::Codes read(const char* row, size_t at, size_t count) {
  typename Row::Codes codes{};
  std::memcpy(&codes, row + at * kItemBytes<Row>, count * kItemBytes<Row>);
  return codes;
}

template <class Row>
ACCEL_INLINE void write(char* row, size_t at, size_t count, const Floats* parts) {
  const typename Row::Codes codes = Row::narrow(parts);
  std::memcpy(row + at * kItemBytes<Row>, &codes, count * kItemBytes<Row>);
}

template <class Row>
ACCEL_INLINE Floats add_and_square(char* total, const char* residual, size_t at, size_t count) {
  const auto codes = read<Row>(total, at, count);
  Floats x[Row::kParts];
  for (int part = 0; part < Row::kParts; ++part) x[part] = Row::widen(codes, part);
  if (residual) {
    const auto addends = read<Row>(residual, at, count);
    for (int part = 0; part < Row::kParts; ++part) x[part] += Row::widen(addends, part);
    write<Row>(total, at, count, x);
    for (Floats& part : x) part = Row::rounded(part);
  }
  Floats squares = x[0] * x[0];
  if constexpr (Row::kParts == 2) squares += x[1] * x[1];
  return squares;
}

template <class Row>
float add_and_sum_squares(char* total, const char* residual, size_t width) {
  constexpr size_t kSums = kPartials / kLanes;
  Floats sums[kSums] = {};
  size_t at = 0;
  for (; at + kStep<Row> <= width; at += kStep<Row>) {
    sums[at / kStep<Row> % kSums] += add_and_square<Row>(total, residual, at, kStep<Row>);
  }
  if (at < width) {
    sums[at / kStep<Row> % kSums] += add_and_square<Row>(total, residual, at, width - at);
  }
  float partials[kPartials];
  std::memcpy(partials, sums, sizeof partials);
  for (size_t half = kPartials / 2; half; half /= 2) {
    for (size_t i = 0; i < half; ++i) partials[i] += partials[i + half];
  }
  return partials[0];
}

template <class Row, class Out>
ACCEL_INLINE void rescale(const Norm& norm, const char* total, float factor, char* out, size_t at,
                          size_t count) {
  const auto codes = read<Row>(total, at, count), weights = read<Row>(norm.weight, at, count);
  Floats results[Row::kParts];
  for (int part = 0; part < Row::kParts; ++part) {
    Floats y = Row::widen(codes, part) * factor;
    if (norm.rounds_first) y = Row::rounded(y);
    y *= Row::widen(weights, part);
    if constexpr (!std::is_same_v<Row, Out>) y = Out::clamp(Row::rounded(y) / norm.scale);
    results[part] = y;
  }
  write<Out>(out, at, count, results);
}

// Gives every NaN one bit pattern.
template <class Row>
__attribute__((noinline)) void tidy(char* row, size_t width) {
  for (size_t at = 0; at < width; at += kStep<Row>) {
    const size_t count = width - at < kStep<Row> ? width - at : kStep<Row>;
    const auto codes = read<Row>(row, at, count);
    Floats x[Row::kParts];
    for (int part = 0; part < Row::kParts; ++part) x[part] = one_nan(Row::widen(codes, part));
    write<Row>(row, at, count, x);
  }
}

template <class Row, class Out>
void add_rms_norm(const Norm& shared, size_t first_row, size_t end_row) {
  const Norm norm = shared;  // which the stores below might otherwise alias
  const size_t width = norm.width;
  for (size_t row = first_row; row < end_row; ++row) {
    const size_t offset = row * width * kItemBytes<Row>;
    char *total = norm.total + offset, *out = norm.out + row * width * kItemBytes<Out>;
    const char* residual = norm.residual ? norm.residual + offset : nullptr;
    const float mean = add_and_sum_squares<Row>(total, residual, width) / static_cast<float>(width);
    const float factor = 1.0f / __builtin_sqrtf(mean + norm.eps);
    size_t at = 0;
    for (; at + kStep<Row> <= width; at += kStep<Row>) {
      rescale<Row, Out>(norm, total, factor, out, at, kStep<Row>);
    }
    if (at < width) rescale<Row, Out>(norm, total, factor, out, at, width - at);
    if (__builtin_isnormal(factor)) continue;
    tidy<Row>(total, width);
    if constexpr (std::is_same_v<Row, Out>) tidy<Row>(out, width);
  }
}

template <class Row>
NormFn norm_kernel(std::string_view dtype, std::string_view out) {
  if (out == dtype) return add_rms_norm<Row, Row>;
  if (out == "float8_e4m3fn") return add_rms_norm<Row, RowOfFloat8<Row, 3, 7, Top::kNan, 448>>;
  if (out == "float8_e5m2")
    return add_rms_norm<Row, RowOfFloat8<Row, 2, 15, Top::kInfinity, 57344>>;
  if (out == "float8_e4m3fnuz") {
    return add_rms_norm<Row, RowOfFloat8<Row, 3, 8, Top::kUnsignedZero, 240>>;
  }
  if (out == "float8_e5m2fnuz") {
    return add_rms_norm<Row, RowOfFloat8<Row, 2, 16, Top::kUnsignedZero, 57344>>;
  }
  return nullptr;
}

NormFn find_norm(std::string_view dtype, std::string_view out) {
  if (dtype == "float32") return norm_kernel<RowOfFloat32>(dtype, out);
  if (dtype == "bfloat16") return norm_kernel<RowOfBFloat16>(dtype, out);
  if (dtype == "float16") return norm_kernel<RowOfFloat16>(dtype, out);
  return nullptr;
}

}  // namespace
}  // namespace accel
