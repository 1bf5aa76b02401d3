// Converts each dtype to and from the type in which it is accumulated. Included by reduce_impl.h.
//
// Each format is a struct. widen() turns one vector of stored bits into one of kParts vectors of
// accumulators, and narrow() rounds all kParts back into one vector. Reductions are elementwise, so
// it does not matter which element goes to which part. Formats narrower than 32 bits put element i
// of each 32-bit lane in part i, which needs shifts but no shuffles.
//
// narrow() writes every NaN with the same bit pattern. Otherwise ranks could get different bits,
// because which NaN payload survives an addition depends on the processor and on the operand order
// that the compiler chose.
#pragma once

#include <cstdint>
#include <type_traits>

namespace accel {
namespace {

constexpr size_t kVectorBytes = ACCEL_VECTOR_BYTES;

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::Type;

using Bits = Vector<uint32_t>;
using Ints = Vector<int32_t>;
using Floats = Vector<float>;

#define ACCEL_INLINE inline __attribute__((always_inline))

ACCEL_INLINE Floats canonical_nan(Floats x) { return x == x ? x : (Floats)(Bits{} + 0x7FC00000u); }
ACCEL_INLINE Vector<double> canonical_nan(Vector<double> x) {
  return x == x ? x : (Vector<double>)(Vector<uint64_t>{} + 0x7FF8000000000000u);
}

// The format of integers, float32 and float64, which are accumulated in their own type.
template <class T>
struct Plain {
  using Lane = T;
  static constexpr int kParts = 1;
  static ACCEL_INLINE Vector<T> widen(Bits bits, int) { return (Vector<T>)bits; }
  static ACCEL_INLINE Bits narrow(const Vector<T>* parts) {
    if constexpr (std::is_floating_point_v<T>) return (Bits)canonical_nan(parts[0]);
    return (Bits)parts[0];
  }
};

struct BFloat16 {
  using Lane = float;
  static constexpr int kParts = 2;
  static ACCEL_INLINE Floats widen(Bits bits, int part) {
    return (Floats)(part == 0 ? bits << 16 : bits & 0xFFFF0000u);
  }
  static ACCEL_INLINE Bits narrow(const Floats* parts) {
    return (round(parts[0]) >> 16) | (round(parts[1]) & 0xFFFF0000u);
  }
  static ACCEL_INLINE Bits round(Floats x) { return round_number((Bits)canonical_nan(x)); }
  static ACCEL_INLINE Bits round_number(Bits bits) { return bits + 0x7FFFu + ((bits >> 16) & 1u); }
};

// How a small float format encodes NaN and infinity, and therefore what overflow produces.
enum class Top {
  kInfinity,      // as in IEEE 754: overflow gives infinity
  kNan,           // "fn": no infinity; the largest bit pattern is NaN; overflow gives NaN
  kSaturate,      // encoded like "fn", but overflow gives the largest finite value
  kUnsignedZero,  // "fnuz": no infinity; the bit pattern of -0 is NaN; overflow gives NaN
};

// A float format of kWidth bits, converted in software. A code is one value's stored bit pattern.
template <int kWidth, int kMantissa, int kBias, Top kTop>
struct SmallFloat {
  using Lane = float;
  static constexpr int kParts = 32 / kWidth;

  static constexpr uint32_t kSign = 1u << (kWidth - 1);
  static constexpr int kShift = 23 - kMantissa;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr int32_t kInfinityCode = kSign - (1u << kMantissa);
  static constexpr int32_t kLargestCode = kTop == Top::kInfinity       ? kInfinityCode - 1
                                          : kTop == Top::kUnsignedZero ? kSign - 1
                                                                       : kSign - 2;
  static constexpr uint32_t kNanCode = kTop == Top::kUnsignedZero ? kSign
                                       : kWidth == 16             ? 0x7E00u
                                                                  : kSign - 1;
  // The float32 whose last mantissa bit equals this format's smallest subnormal. Adding it to a
  // small value rounds that value to a subnormal, whose code is left in the low bits.
  static constexpr uint32_t kSubnormalAnchor = uint32_t{127 + 24 - kBias - kMantissa} << 23;

  static ACCEL_INLINE Floats widen(Bits bits, int part) {
    const Bits code = (bits >> (part * kWidth)) & (2 * kSign - 1);
    const Bits magnitude = code & (kSign - 1);
    const Bits anchor = Bits{} + kSubnormalAnchor;
    const Bits subnormal = (Bits)((Floats)(anchor + magnitude) - (Floats)anchor);
    Bits wide = (Ints)magnitude < (1 << kMantissa) ? subnormal : (magnitude << kShift) + kRebias;
    if constexpr (kTop == Top::kInfinity) {
      wide = (Ints)magnitude >= kInfinityCode ? wide | 0x7F800000u : wide;
    } else {
      wide = (kTop == Top::kUnsignedZero ? code : magnitude) == kNanCode ? ~Bits{} : wide;
    }
    return (Floats)(wide | ((code & kSign) << (32 - kWidth)));
  }

  static ACCEL_INLINE Bits narrow(const Floats* parts) {
    Bits bits{};
    for (int part = 0; part < kParts; ++part) bits |= round(parts[part]) << (part * kWidth);
    return bits;
  }

  static ACCEL_INLINE Bits round(Floats x) {
    const Bits magnitude = (Bits)x & 0x7FFFFFFFu;
    const Bits sign = ((Bits)x >> (32 - kWidth)) & kSign;
    const Bits anchor = Bits{} + kSubnormalAnchor;
    const Bits subnormal = (Bits)((Floats)magnitude + (Floats)anchor) - anchor;
    const Bits odd = (magnitude >> kShift) & 1u;
    const Bits normal = (magnitude - kRebias + ((1u << (kShift - 1)) - 1) + odd) >> kShift;
    const Bits code = (Ints)magnitude < int32_t{kRebias + (1u << 23)} ? subnormal : normal;

    Bits finite = code | sign;
    Bits overflow = Bits{} + kNanCode;
    if constexpr (kTop == Top::kInfinity) overflow = sign | uint32_t{kInfinityCode};
    if constexpr (kTop == Top::kSaturate) overflow = sign | uint32_t{kLargestCode};
    if constexpr (kTop == Top::kUnsignedZero) finite = code == 0u ? code : finite;
    const Bits rounded = (Ints)code > kLargestCode ? overflow : finite;
    return x == x ? rounded : Bits{} + kNanCode;
  }
};

#if ACCEL_VECTOR_BYTES == 16
using Float16 = SmallFloat<16, 10, 15, Top::kInfinity>;
#else
struct Float16 {
  using Lane = float;
  static constexpr int kParts = 2;
  static constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
#if ACCEL_VECTOR_BYTES == 32
  static ACCEL_INLINE Floats widen(Bits bits, int part) {
    return _mm256_cvtph_ps(part == 0 ? _mm256_castsi256_si128((__m256i)bits)
                                     : _mm256_extracti128_si256((__m256i)bits, 1));
  }
  static ACCEL_INLINE Bits narrow(const Floats* parts) {
    return (Bits)_mm256_set_m128i(_mm256_cvtps_ph(canonical_nan(parts[1]), kToNearest),
                                  _mm256_cvtps_ph(canonical_nan(parts[0]), kToNearest));
  }
#else
  // The unmasked intrinsics make GCC 12 warn about its own header.
  static constexpr __mmask16 kAll = 0xFFFF;
  static ACCEL_INLINE Floats widen(Bits bits, int part) {
    return _mm512_maskz_cvtph_ps(kAll, part == 0 ? _mm512_extracti32x8_epi32((__m512i)bits, 0)
                                                 : _mm512_extracti32x8_epi32((__m512i)bits, 1));
  }
  static ACCEL_INLINE Bits narrow(const Floats* parts) {
    const __m256i low = _mm512_maskz_cvtps_ph(kAll, canonical_nan(parts[0]), kToNearest);
    const __m256i high = _mm512_maskz_cvtps_ph(kAll, canonical_nan(parts[1]), kToNearest);
    return (Bits)_mm512_inserti32x8(_mm512_castsi256_si512(low), high, 1);
  }
#endif
};
#endif

}  // namespace
}  // namespace accel
