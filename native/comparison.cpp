// The few steps that differ between instruction sets, and the choice among them.
#include "comparison.h"

#include "comparison_elements.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef __FAST_MATH__
#error "-ffast-math would hide NaNs from the comparison"
#endif

// The functions between these two may use instructions that the rest of the library may not.
#define PRAGMA(words) _Pragma(#words)
#ifdef __clang__
#define BEGIN_TARGET(set) \
  PRAGMA(clang attribute push(__attribute__((target(set))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(set) PRAGMA(GCC push_options) PRAGMA(GCC target(set))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

namespace {

constexpr int kTile = 512;
constexpr int32_t kExponent = 0xFF << 23;
// Between these, float32 can hold a value's error, and the number that rounds it to 16 bits.
constexpr double kTiny = 1e-30, kHuge = 1e30;
// float32's own rounding must not acquit an element, so the verdict gets those near the limit too.
constexpr double kSuspectExcess = 1 - 1.0 / (1 << 20);

// For each choice among `kCount` lanes, the places of the chosen ones' parts, first to last.
template <class Place, int kCount, int kParts>
struct Shuffles {
  alignas(32) Place of[1 << kCount][kCount * kParts] = {};

  constexpr Shuffles() {
    for (int choice = 0; choice < 1 << kCount; ++choice) {
      for (int part = 0, count = 0; part < kCount * kParts; ++part) {
        if (choice >> part / kParts & 1) of[choice][count++] = part;
      }
    }
  }
};

inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address)); }

// `smaller(a, b)` gives `b` if `a` is a NaN. `bits` has a bit for each lane that is true.
// `compressed` moves the lanes that have a bit to the front, and leaves anything in the others.
#if defined(__x86_64__)
BEGIN_TARGET("avx2,fma,f16c,popcnt")
namespace avx2 {
typedef float Floats __attribute__((vector_size(32)));
typedef double Doubles __attribute__((vector_size(32)));
inline Floats from_half(const void* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
inline Floats from_bfloat(const void* p) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(p)), 16);
}
inline Doubles widened(const void* p) { return _mm256_cvtps_pd(read<__m128>(p)); }
inline Floats narrowed(const char* p) {
  const double* from = reinterpret_cast<const double*>(p);
  const __m256 low = _mm256_castps128_ps256(_mm256_cvtpd_ps(_mm256_loadu_pd(from)));
  return _mm256_insertf128_ps(low, _mm256_cvtpd_ps(_mm256_loadu_pd(from + 4)), 1);
}
inline void store_narrowed(float* p, Doubles v) { _mm_storeu_ps(p, _mm256_cvtpd_ps(v)); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline unsigned bits(decltype(Floats{} > Floats{}) m) { return _mm256_movemask_ps((Floats)m); }
template <class Vector>
inline Vector compressed(Vector v, size_t kept) {
  static constexpr Shuffles<int32_t, sizeof v / sizeof v[0], sizeof v[0] / 4> kShuffles;
  const __m256i places = _mm256_load_si256(reinterpret_cast<const __m256i*>(kShuffles.of[kept]));
  return (Vector)_mm256_permutevar8x32_ps((__m256)v, places);
}
#include "comparison_tiles.h"
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512dq,avx2,fma,f16c,popcnt")
#ifndef __clang__  // GCC 12 warns of the undefined lanes in its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
namespace avx512 {
typedef float Floats __attribute__((vector_size(64)));
typedef double Doubles __attribute__((vector_size(64)));
inline __m256i codes(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
inline Floats from_half(const void* p) { return _mm512_cvtph_ps(codes(p)); }
inline Floats from_bfloat(const void* p) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(codes(p)), 16);
}
inline Doubles widened(const void* p) { return _mm512_cvtps_pd((__m256)codes(p)); }
inline Floats narrowed(const char* p) {
  const __m512 low = _mm512_castps256_ps512(_mm512_cvtpd_ps(_mm512_loadu_pd(p)));
  return _mm512_insertf32x8(low, _mm512_cvtpd_ps(_mm512_loadu_pd(p + 64)), 1);
}
inline void store_narrowed(float* p, Doubles v) { _mm256_storeu_ps(p, _mm512_cvtpd_ps(v)); }
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline unsigned bits(decltype(Floats{} > Floats{}) m) { return _mm512_movepi32_mask((__m512i)m); }
inline Floats compressed(Floats v, size_t kept) { return _mm512_maskz_compress_ps(kept, v); }
inline Doubles compressed(Doubles v, size_t kept) { return _mm512_maskz_compress_pd(kept, v); }
#include "comparison_tiles.h"
}  // namespace avx512
END_TARGET

#elif defined(__aarch64__)
namespace neon {
typedef float Floats __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(16)));
inline Floats from_half(const void* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
inline Floats from_bfloat(const void* p) { return (Floats)vshll_n_u16(read<uint16x4_t>(p), 16); }
inline Doubles widened(const void* p) { return vcvt_f64_f32(read<float32x2_t>(p)); }
inline Floats narrowed(const char* p) {
  return vcvt_high_f32_f64(vcvt_f32_f64(read<float64x2_t>(p)), read<float64x2_t>(p + 16));
}
inline void store_narrowed(float* p, Doubles v) { vst1_f32(p, vcvt_f32_f64(v)); }
inline Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
inline Floats smaller(Floats a, Floats b) { return vminnmq_f32(a, b); }
inline unsigned bits(decltype(Floats{} > Floats{}) m) {
  return vaddvq_u32((uint32x4_t)m & uint32x4_t{1, 2, 4, 8});
}
template <class Vector>
inline Vector compressed(Vector v, size_t kept) {
  static constexpr Shuffles<uint8_t, sizeof v / sizeof v[0], sizeof v[0]> kShuffles;
  return (Vector)vqtbl1q_u8((uint8x16_t)v, vld1q_u8(kShuffles.of[kept]));
}
#include "comparison_tiles.h"
}  // namespace neon
#endif

struct Variant {
  const char* name;
  int64_t (*add_tiles)(const Operands&, const Limits&, Totals&);
};

Variant usable(int32_t number) {
#if defined(__x86_64__)
  // Every CPU with these two has POPCNT, and F16C, for which older compilers have no test.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  if (has_avx2 && has_avx512 && number-- == 0) return {"avx512", avx512::add_tiles};
  if (has_avx2 && number-- == 0) return {"avx2", avx2::add_tiles};
#elif defined(__aarch64__)
  if (number-- == 0) return {"neon", neon::add_tiles};
#endif
  return {number == 0 ? "scalar" : nullptr, nullptr};
}

}  // namespace

const char* probe_variant(int32_t number) { return usable(number).name; }

bool probe_compare(int32_t number, const Operands* in, const Limits* limits, Totals* totals) {
  const Variant variant = usable(number);
  if (!variant.name) return false;
  *totals = Totals();
  totals->size = static_cast<double>(in->size);
  const int64_t added = variant.add_tiles ? variant.add_tiles(*in, *limits, *totals) : 0;
  add_elements(*in, *limits, added, in->size, *totals);
  return true;
}
