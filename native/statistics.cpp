// A dump's statistics of float32 or bfloat16 values, in one pass over their memory.
// probe_agent/dump/native_statistics.py is its binding.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace {

// Sixteen bytes are a register on every x86-64 and aarch64, and memory is the limit anyway.
using Floats = float __attribute__((vector_size(16)));
using Counts = int32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(8)));
using Bits = uint32_t __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr int kChains = 2;  // Independent sums, so that one addition need not wait for the last.
constexpr int kStride = kLanes * kChains;
constexpr int kBlock = 1024;  // Sums go on in double after so many, which keeps them short.
constexpr Floats kZero = {0, 0, 0, 0};
constexpr Floats kInfinity = {INFINITY, INFINITY, INFINITY, INFINITY};

struct Totals {
  double low, high;     // Of the finite values. The wrong way round if there is none.
  double sum, squares;  // They mean nothing unless all values are finite.
  double nan, posinf, neginf;
};

struct Float32 {
  static constexpr int kBytes = 4;
  static Floats load(const char* values) {
    Floats loaded;
    std::memcpy(&loaded, values, sizeof loaded);
    return loaded;
  }
};

struct Bfloat16 {
  static constexpr int kBytes = 2;
  static Floats load(const char* values) {
    Halves halves;
    std::memcpy(&halves, values, sizeof halves);
    return reinterpret_cast<Floats>(Bits{halves[0], halves[1], halves[2], halves[3]} << 16);
  }
};

void add_extremes(Floats low, Floats high, Totals& totals) {
  for (int lane = 0; lane < kLanes; ++lane) {
    totals.low = std::min<double>(totals.low, low[lane]);
    totals.high = std::max<double>(totals.high, high[lane]);
  }
}

// Returns false, and adds nothing, if a value or a square is not finite.
template <class Format>
bool add_finite(const char* values, int64_t count, Totals& totals) {
  Floats low[kChains] = {kInfinity, kInfinity}, high[kChains] = {-kInfinity, -kInfinity};
  Floats sums[kChains] = {}, squares[kChains] = {};
  for (int64_t at = 0; at < count; at += kStride) {
#pragma GCC unroll 2
    for (int chain = 0; chain < kChains; ++chain) {
      const Floats x = Format::load(values + (at + chain * kLanes) * Format::kBytes);
      low[chain] = low[chain] < x ? low[chain] : x;
      high[chain] = high[chain] > x ? high[chain] : x;
      sums[chain] += x;
      squares[chain] += x * x;
    }
  }
  double sum = 0, square = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    sum += double{sums[0][lane]} + sums[1][lane];
    square += double{squares[0][lane]} + squares[1][lane];
  }
  if (!std::isfinite(square)) return false;
  add_extremes(low[0] < low[1] ? low[0] : low[1], high[0] > high[1] ? high[0] : high[1], totals);
  totals.sum += sum;
  totals.squares += square;
  return true;
}

template <class Format>
void add_any(const char* values, int64_t count, Totals& totals) {
  Floats low = kInfinity, high = -kInfinity;
  Counts nan = {}, posinf = {}, neginf = {};  // A comparison that holds gives -1.
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats x = Format::load(values + at * Format::kBytes);
    const Counts finite = x - x == kZero;
    low = finite & (x < low) ? x : low;
    high = finite & (x > high) ? x : high;
    nan -= x != x;
    posinf -= x == kInfinity;
    neginf -= x == -kInfinity;
  }
  add_extremes(low, high, totals);
  totals.squares = INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) {
    totals.nan += nan[lane];
    totals.posinf += posinf[lane];
    totals.neginf += neginf[lane];
  }
}

void add_one(double x, Totals& totals) {
  if (std::isfinite(x)) {
    totals.low = std::min(totals.low, x);
    totals.high = std::max(totals.high, x);
  } else {
    ++(std::isnan(x) ? totals.nan : x > 0 ? totals.posinf : totals.neginf);
  }
  totals.sum += x;
  totals.squares += x * x;
}

template <class Format>
void add_all(const char* values, int64_t count, Totals& totals) {
  const int64_t whole = count - count % kStride;
  for (int64_t at = 0; at < whole; at += kBlock) {
    const char* block = values + at * Format::kBytes;
    const int64_t size = std::min<int64_t>(kBlock, whole - at);
    if (!std::isfinite(totals.squares) || !add_finite<Format>(block, size, totals)) {
      add_any<Format>(block, size, totals);
    }
  }
  for (int64_t at = whole; at < count; ++at) {
    char padded[sizeof(Floats)] = {};
    std::memcpy(padded, values + at * Format::kBytes, Format::kBytes);
    add_one(Format::load(padded)[0], totals);
  }
}

}  // namespace

// Adds `count` values to `totals`, which are seven doubles. A `width` of 2 means bfloat16.
extern "C" __attribute__((visibility("default"))) void probe_add_values(
    const char* values, int64_t count, int width, void* totals) {
  const auto add = width == Bfloat16::kBytes ? add_all<Bfloat16> : add_all<Float32>;
  add(values, count, *static_cast<Totals*>(totals));
}
