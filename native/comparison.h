// Compares an output with its float64 reference in one pass over memory.
//
// probe_server/verdict/error_scan.py is the binding. Its `plain_scan` and `metrics.plain_totals`
// define each figure, and the tests hold every variant to them.
#pragma once

#include <cstdint>

enum Kind : int32_t { kFloat16, kBfloat16, kFloat32, kFloat64 };

// What the output's dtype allows: `metrics.Limits`, `formats.Format`, and the least allowance.
struct Limits {
  double small, relative, absolute, benchmark_absolute, ulps, guard;
  double unit, smallest_normal, largest, floor;
  double allowance;
};

// `metrics.Totals`, and then what the verdict needs.
struct Totals {
  double size, products, actual_squares, expected_squares, non_finite, non_finite_wrong;
  double off_hundredth, off_thousandth, off_ten_thousandth, above, below;
  double normal, small_off, small_failing, squared_errors, relative, relative_failing;
  double ulps, ulps_failing, max_error, max_relative, max_ulps;
  double actual_non_finite, max_actual;
  double ratio, stale;
};

// The arrays are dense and need no alignment.
struct Operands {
  const void* actual;
  const void* before;  // What the output held before the call, or null.
  const void* expected;
  // A bit for each element, the lowest first, all clear. Those beyond the allowance are set.
  uint8_t* suspects;
  int64_t size;
  Kind actual_kind, before_kind;
};

#pragma GCC visibility push(default)
extern "C" {

// Names the variants that this CPU can run, from the fastest at 0. Null beyond the last.
const char* probe_variant(int32_t number);

// Returns false if there is no such variant.
bool probe_compare(int32_t number, const Operands* in, const Limits* limits, Totals* totals);
}
#pragma GCC visibility pop
