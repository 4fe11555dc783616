// The comparison one element at a time, in float64. It takes whatever the vector code leaves.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "comparison.h"

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kSingleUnit = 1.0 / (1 << 24);
constexpr double kStaleExcess = 0.25;

template <class Value>
inline Value read(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline int width(Kind kind) { return kind == kFloat64 ? 8 : kind == kFloat32 ? 4 : 2; }
inline void raise_to(double& top, double value) { top = value > top ? value : top; }

inline const char* address(const void* array, Kind kind, int64_t index) {
  return static_cast<const char*>(array) + index * width(kind);
}

inline double element(const void* array, Kind kind, int64_t index) {
  const char* from = address(array, kind, index);
  if (kind == kFloat64) return read<double>(from);
  if (kind == kFloat32) return read<float>(from);
  const uint32_t code = read<uint16_t>(from), upper = code << 16;
  if (kind == kBfloat16) return read<float>(&upper);
  const int exponent = code >> 10 & 31, fraction = code & 1023;
  double size = fraction * kSingleUnit;
  if (exponent) size = (1024 + fraction) * kSingleUnit * (1 << (exponent - 1));
  if (exponent == 31) size = fraction ? std::numeric_limits<double>::quiet_NaN() : kInfinity;
  return code >> 15 ? -size : size;
}

// The gap between the format's values around `size`.
inline double spacing(double size, const Limits& limits) {
  raise_to(size, limits.smallest_normal);
  const uint64_t binade = read<uint64_t>(&size) & uint64_t{0x7FF} << 52;
  return read<double>(&binade) * (2 * limits.unit);
}

// Rounds as torch does: to float32, and from there to 16 bits.
inline double nearest(double value, const Limits& limits) {
  if (limits.unit < kSingleUnit) return value;
  value = static_cast<float>(value);
  if (limits.unit == kSingleUnit || !std::isfinite(value)) return value;
  const double shift = spacing(std::fabs(value), limits) * (int64_t{3} << 51);
  value = (value + shift) - shift;  // The sum has no finer bits than the spacing.
  return std::fabs(value) > limits.largest ? std::copysign(kInfinity, value) : value;
}

inline void add_finite(double a, double r, double due, const Limits& limits, Totals& totals) {
  const double error = std::fabs(a - r), size = std::fabs(r);
  const double relative = error / (size + limits.guard), ulps = error / spacing(size, limits);
  totals.products += a * r;
  totals.actual_squares += a * a;
  totals.expected_squares += r * r;
  totals.off_hundredth += relative >= 1e-2;
  totals.off_thousandth += relative >= 1e-3;
  totals.off_ten_thousandth += relative >= 1e-4;
  totals.above += a > due;
  totals.below += a < due;
  totals.ulps += ulps;
  totals.ulps_failing += ulps > limits.ulps;
  raise_to(totals.max_ulps, ulps);
  raise_to(totals.max_error, error);
  if (size > limits.small) {
    totals.normal += 1;
    totals.squared_errors += error * error;
    totals.relative += relative;
    totals.relative_failing += relative > limits.relative;
    raise_to(totals.max_relative, relative);
  } else {
    totals.small_off += error > limits.benchmark_absolute;
    totals.small_failing += error > limits.absolute;
  }
}

// Returns the error, as `Comparison.error` defines it.
inline double add_element(double a, double r, const Limits& limits, Totals& totals) {
  const double due = nearest(r, limits);
  if (std::isfinite(a)) {
    raise_to(totals.max_actual, std::fabs(a));
  } else {
    totals.actual_non_finite += 1;
  }
  if (std::isfinite(a) && std::isfinite(due)) {
    add_finite(a, r, due, limits, totals);
    return std::fabs(a - r);
  }
  totals.non_finite += 1;
  if (a == due || (std::isnan(a) && std::isnan(due))) return 0;
  totals.non_finite_wrong += 1;
  if (!std::isfinite(r)) return kInfinity;
  if (std::isfinite(a)) return std::fabs(a - r);
  const bool tipped = a * r > 0 && std::fabs(r) > limits.largest / 2;
  return tipped ? std::fmax(limits.largest - std::fabs(r), 0) : kInfinity;
}

void add_elements(const Operands& in, const Limits& limits, int64_t start, int64_t end,
                  Totals& out) {
  Totals totals = out;  // A copy, which the compiler knows that no other pointer reaches.
  for (int64_t i = start; i < end; ++i) {
    const double a = element(in.actual, in.actual_kind, i), r = element(in.expected, kFloat64, i);
    const double error = add_element(a, r, limits, totals);
    if (error == 0) continue;
    const double size = std::isfinite(r) ? std::fabs(r) : 0;
    const double excess = error / (size * limits.allowance + limits.floor);
    raise_to(totals.ratio, excess);
    if (excess > 1) in.suspects[i / 8] |= 1 << i % 8;
    if (in.before && excess > kStaleExcess && a == element(in.before, in.before_kind, i)) {
      totals.stale = 1;
    }
  }
  out = totals;
}

}  // namespace
