// Vectors for the instruction set being compiled. Arithmetic uses the compiler's vector
// operators, and intrinsics cover the rest. No other kernel file uses vector intrinsics.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels.h"

#if defined(RUNNER_avx512) || defined(RUNNER_avx512bw)
#define RUNNER_512
#endif
#if defined(RUNNER_512) || defined(RUNNER_avx2)
#define RUNNER_X86
#include <immintrin.h>
#elif defined(RUNNER_neon) || defined(RUNNER_neon_dot)
#define RUNNER_ARM
#include <arm_neon.h>
#endif

#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))  // for a lambda
#define UNROLL _Pragma("GCC unroll 32")

// Every build has its own copy of what is in this namespace, so the linker cannot mix them.
namespace runner {
namespace {

// A tile of a product keeps the sums of kRows rows times kTileVectors vectors in registers.
// An integer tile has kInt8Rows rows: fewer where a product needs registers of its own.
#if defined(RUNNER_512)
constexpr int kLanes = 16, kRows = 6, kInt8Rows = 6, kTileVectors = 4;
#elif defined(RUNNER_avx2)
constexpr int kLanes = 8, kRows = 6, kInt8Rows = 5, kTileVectors = 2;
#elif defined(RUNNER_ARM)
constexpr int kLanes = 4, kRows = 5, kInt8Rows = 5, kTileVectors = 4;
#else
constexpr int kLanes = 4, kRows = 2, kInt8Rows = 2, kTileVectors = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

enum class Half : uint16_t {};
enum class Bfloat16 : uint16_t {};

INLINE Size min(Size a, Size b) { return a < b ? a : b; }
INLINE Size max(Size a, Size b) { return a < b ? b : a; }

// These three propagate a NaN in `a`.
#if defined(RUNNER_512)
INLINE Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(-1, b, a); }
INLINE Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(-1, b, a); }
#elif defined(RUNNER_avx2)
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(b, a); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(b, a); }
#else
INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }
#endif
INLINE Floats abs(Floats a) { return Floats(Words(a) & 0x7fffffffu); }

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat_int(int32_t value) { return value + Ints{}; }

#if defined(RUNNER_X86) || defined(RUNNER_ARM)
constexpr bool kFused = true;  // whether `fma` rounds once
#else
constexpr bool kFused = false;
#endif

// a * b + c
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(RUNNER_512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(RUNNER_avx2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(RUNNER_ARM)
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
  return a * b + c;
#endif
}

INLINE Floats from_half(Shorts half) {
#if defined(RUNNER_512)
  return _mm512_cvtph_ps(__m256i(half));
#elif defined(RUNNER_avx2)
  return _mm256_cvtph_ps(__m128i(half));
#elif defined(RUNNER_ARM)
  return Floats(vcvt_f32_f16(float16x4_t(half)));
#else
  const Words bits = __builtin_convertvector(half, Words), shifted = (bits & 0x7fffu) << 13;
  const Words size =
      shifted < 0x0f800000u ? Words(Floats(shifted) * 0x1p112f) : shifted | 0x7f800000u;
  return Floats(size | (bits & 0x8000u) << 16);
#endif
}

// Rounds to the nearest, ties to even.
INLINE Shorts to_half(Floats value) {
#if defined(RUNNER_512)
  return Shorts(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(RUNNER_avx2)
  return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(RUNNER_ARM)
  return Shorts(vcvt_f16_f32(float32x4_t(value)));
#else
  const Words size = Words(abs(value));
  const Words subnormal = Words(abs(value) + 0.5f) - 0x3f000000u;  // the addition rounds it
  const Words normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
  const Words special = size > 0x7f800000u ? Words{} + 0x7e00u : Words{} + 0x7c00u;
  const Words bits = size < 0x38800000u ? subnormal : size < 0x47800000u ? normal : special;
  return __builtin_convertvector(bits | (Words(value) >> 16 & 0x8000u), Shorts);
#endif
}

INLINE Floats from_bfloat16(Shorts bits) {
#if defined(RUNNER_512)
  return Floats(Words(_mm512_cvtepu16_epi32(__m256i(bits))) << 16);
#elif defined(RUNNER_avx2)
  return Floats(Words(_mm256_cvtepu16_epi32(__m128i(bits))) << 16);
#elif defined(RUNNER_ARM)
  return Floats(vshll_n_u16(uint16x4_t(bits), 16));
#else
  return Floats(__builtin_convertvector(bits, Words) << 16);
#endif
}

INLINE Bytes low_bytes(Ints value) {
#if defined(RUNNER_avx2)
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(value), _mm256_set1_epi32(0x0c080400));
  return Bytes(_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1))));
#else
  return __builtin_convertvector(value, Bytes);
#endif
}

// Only x86 multiplies unsigned bytes by signed ones. Elsewhere, 8-bit levels are moved down by this
// much first.
#if defined(RUNNER_X86)
constexpr int32_t kLevelShift = 0;
#else
constexpr int32_t kLevelShift = 128;
#endif

// Adds to each lane its four unsigned levels of `Bits` times its four signed bytes of `x`. Without
// VNNI, x86 adds neighbouring products in 16 bits. So with 8 bits, each pair of `x` must sum to at
// most 128 in size; and no byte of `x` is ever -128.
template <int Bits>
INLINE Ints dot(Ints sums, Words levels, Ints x) {
  if constexpr (Bits == 8 && kLevelShift) levels ^= 0x80808080u;
#if defined(RUNNER_avx512)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(x));  // GCC copies `sums` otherwise
  return sums;
#elif defined(RUNNER_avx512bw)
  const __m512i pairs = _mm512_maddubs_epi16(__m512i(levels), __m512i(x));
  sums += Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  asm("" : "+v"(sums));  // or GCC regroups the additions, and runs out of registers
  return sums;
#elif defined(RUNNER_avx2)
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(levels), __m256i(x));
  sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sums));
  return sums;
#elif defined(RUNNER_neon_dot)
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(levels), int8x16_t(x)));
#elif defined(RUNNER_neon)
  const int8x16_t a = int8x16_t(levels), b = int8x16_t(x);
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return Ints(vpadalq_s16(int32x4_t(sums), pairs));
#else
  UNROLL for (int up = 0; up < 32; up += 8) {
    sums += (Ints(levels << up) >> 24) * (Ints(Words(x) << up) >> 24);
  }
  return sums;
#endif
}

// Memory needs no alignment. With a `count`, only that many lanes are touched; the rest read 0.

template <class Vector, class T>
INLINE Vector read(const T* from, Size count = kLanes) {
  Vector value = {};
  std::memcpy(&value, from, count * sizeof(value[0]));
  return value;
}

template <class Vector>
INLINE void write(void* to, Vector value, Size count = kLanes) {
  std::memcpy(to, &value, count * sizeof(value[0]));
}

INLINE Floats load(const float* p, Size count = kLanes) { return read<Floats>(p, count); }
INLINE Floats load(const Half* p, Size count = kLanes) { return from_half(read<Shorts>(p, count)); }
INLINE Floats load(const Bfloat16* p, Size count = kLanes) {
  return from_bfloat16(read<Shorts>(p, count));
}

INLINE void store(float* p, Floats value, Size count = kLanes) { write(p, value, count); }
INLINE void store(Half* p, Floats value, Size count = kLanes) { write(p, to_half(value), count); }
INLINE void store(Bfloat16* p, Floats value, Size count = kLanes) {  // truncates
  write(p, __builtin_convertvector(Words(value) >> 16, Shorts), count);
}

// Asks for `Bytes` from that far past `start`, which may be past its end: a prefetch cannot fault.
template <Size Bytes>
INLINE void prefetch(const void* start, Size offset) {
  for (Size line = 0; line < Bytes; line += 64) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(start) + offset + line;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
}

// Calls visit(T{}) with the element type of a float format.
template <class Visit>
INLINE void with_type(Format format, const Visit& visit) {
  if (format == Format::kFloat16) return visit(Half{});
  if (format == Format::kBfloat16) return visit(Bfloat16{});
  visit(float{});
}

// Calls visit(offset, count) for each vector of `size` values.
template <class Visit>
[[gnu::flatten]] inline void each_vector(Size size, const Visit& visit) {
  Size at = 0;
  for (; at + kLanes <= size; at += kLanes) visit(at, Size{kLanes});
  if (at < size) visit(at, size - at);
}

// Lane i of the result is lane Pick::lane(i) of `a` followed by `b`.
template <class Pick, int... Lane>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(Lane)...});
#endif
}

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

template <int Distance>
struct Swap {
  static constexpr int lane(int i) { return i ^ Distance; }
};

template <int First>
struct Zip {
  static constexpr int lane(int i) { return First + i / 2 + i % 2 * kLanes; }
};

// Every lane of the result is the combination of all lanes.
template <int Distance = kLanes / 2, class Combine>
INLINE Floats reduce(Floats x, const Combine& combine) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    return reduce<Distance / 2>(combine(x, shuffle<Swap<Distance>>(x, x, kEachLane)), combine);
  }
}

INLINE Floats sum_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
INLINE Floats max_lanes(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

template <int Parity>
struct Unzip {
  static constexpr int lane(int i) { return 2 * i + Parity; }
};

// Lane i of the result is the highest lane of `vectors[i]`, which are overwritten.
INLINE Floats max_of_each(Floats (&vectors)[kLanes]) {
  UNROLL for (int count = kLanes / 2; count > 0; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) {
      const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = max(shuffle<Unzip<0>>(a, b, kEachLane), shuffle<Unzip<1>>(a, b, kEachLane));
    }
  }
  return vectors[0];
}

INLINE void transpose(Floats (&rows)[kLanes]) {
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Floats zipped[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(rows[i], rows[i + kLanes / 2], kEachLane);
      zipped[2 * i + 1] = shuffle<Zip<kLanes / 2>>(rows[i], rows[i + kLanes / 2], kEachLane);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

}  // namespace
}  // namespace runner
