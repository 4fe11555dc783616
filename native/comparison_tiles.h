// The vector code. comparison.cpp includes it once for each instruction set, after defining the
// types `Floats` and `Doubles`, and the functions `from_half`, `from_bfloat`, `widened`,
// `store_narrowed`, `larger`, `smaller` and `bits`.
//
// Memory is read once, a tile at a time. Differences and the cosine's sums are taken in float64.
// The rest is float32, which has twice the lanes, so those figures are good to six digits. A tile
// whose values are beyond that, such as one with a NaN, is left to `add_elements`.

constexpr int kLanes = sizeof(Floats) / sizeof(float);
using Mask = decltype(Floats{} > Floats{});  // A lane that is true is -1.

inline Floats splat(double value) { return static_cast<float>(value) - Floats{}; }
inline Floats magnitude(Floats value) { return (Floats)((Mask)value & INT32_MAX); }
inline Floats where(Mask mask, Floats value) { return (Floats)((Mask)value & mask); }
inline void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
inline double sum(Vector lanes) {
  auto total = lanes[0];
  for (unsigned lane = 1; lane < sizeof lanes / sizeof total; ++lane) total += lanes[lane];
  return total;
}

inline float peak(Floats lanes) {
  float top = lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) top = lanes[lane] > top ? lanes[lane] : top;
  return top;
}

// Returns the tile at `start` as float32, or null if that would change a value.
inline const char* as_singles(const void* array, Kind kind, int64_t start, float* buffer) {
  const char* from = address(array, kind, start);
  if (kind == kFloat32) return from;
  if (kind == kFloat16) {
    for (int i = 0; i < kTile; i += kLanes) store(buffer + i, from_half(from + 2 * i));
  } else if (kind == kBfloat16) {
    for (int i = 0; i < kTile; i += kLanes) store(buffer + i, from_bfloat(from + 2 * i));
  } else {
    decltype(Doubles{} != Doubles{}) changed = {};
    for (int i = 0; i < kTile; i += kLanes / 2) {
      store_narrowed(buffer + i, load<Doubles>(from + 8 * i));
      changed |= widened(buffer + i) != load<Doubles>(from + 8 * i);
    }
    if (bits((Mask)changed)) return nullptr;
  }
  return reinterpret_cast<const char*>(buffer);
}

// `top` is the largest of `values`, which mostly saves the count.
inline double count_above(const float* values, double limit, float top) {
  if (top <= limit) return 0;
  const Floats bound = splat(limit);
  Mask even = {}, odd = {};
  for (int i = 0; i < kTile; i += 2 * kLanes) {
    even -= load(values + i) > bound;
    odd -= load(values + i + kLanes) > bound;
  }
  return sum(even + odd);
}

template <bool kSixteenBits>
class Tile {
 public:
  Tile(const Operands& in, const Limits& limits) : in_(in), limits_(limits) {}

  // Returns false, having added nothing, if the tile needs float64.
  bool add(int64_t start, Totals& totals) {
    start_ = start;
    actual_ = as_singles(in_.actual, in_.actual_kind, start, singles_);
    if (!actual_) return false;
    if (!subtract()) return add_as_mask(totals);
    if (!measure_ulps() || !measure_shares()) return false;
    if (in_.before && !totals.stale && ratio_ > kStaleExcess) {
      const char* before = as_singles(in_.before, in_.before_kind, start, old_);
      if (!before) return false;
      totals.stale = has_stale(before);
    }
    if (ratio_ > kSuspectExcess) mark_suspects();
    add_to(totals);
    return true;
  }

 private:
  Floats actual(int i) const { return load(actual_ + 4 * i); }

  // Each loop asks for its share of a later tile. Beyond the array, a prefetch does no harm.
  uintptr_t ahead(const void* array, Kind kind) const {
    return reinterpret_cast<uintptr_t>(array) + (start_ + 2 * kTile) * width(kind);
  }

  bool subtract() {
    const char* const expected = address(in_.expected, kFloat64, start_);
    const char* const actual = actual_;
    const uintptr_t next = ahead(in_.actual, in_.actual_kind);
    const int step = width(in_.actual_kind);
    Doubles products[2] = {}, actuals[2] = {}, expecteds[2] = {};
    for (int i = 0; i < kTile; i += kLanes) {
      prefetch(next + i * step);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const int at = i + half * kLanes / 2;
        const Doubles a = widened(actual + 4 * at), r = load<Doubles>(expected + 8 * at);
        products[half] += a * r;
        actuals[half] += a * a;
        expecteds[half] += r * r;
        store_narrowed(expected_ + at, r);
        store_narrowed(error_ + at, a - r);
      }
    }
    products_ = sum(products[0] + products[1]);
    actual_squares_ = sum(actuals[0] + actuals[1]);
    expected_squares_ = sum(expecteds[0] + expecteds[1]);
    return actual_squares_ + expected_squares_ < kInfinity;
  }

  // Masks hold long stretches of minus infinity.
  bool add_as_mask(Totals& totals) const {
    Mask other = {};
    for (int i = 0; i < kTile; i += kLanes) {
      other |= (actual(i) != splat(-kInfinity)) | (load(expected_ + i) != splat(-kInfinity));
    }
    if (bits(other)) return false;
    totals.non_finite += kTile;
    return true;
  }

  bool measure_ulps() {
    const Floats smallest_normal = splat(limits_.smallest_normal);
    const Floats shifts = splat(limits_.unit * (3 << 23));
    const uintptr_t next = ahead(in_.expected, kFloat64);
    Floats total = {}, top = {}, top_error = {}, top_size = {}, least_size = splat(1);
    Mask above = {}, below = {};
    for (int i = 0; i < kTile; i += kLanes) {
      prefetch(next + i * 4);
      Floats due = load(expected_ + i);
      const Floats error = magnitude(load(error_ + i)), size = magnitude(due);
      const Mask binade = (Mask)larger(size, smallest_normal) & kExponent;
      if (kSixteenBits) due = (due + (Floats)binade * shifts) - (Floats)binade * shifts;
      above -= actual(i) > due;
      below -= actual(i) < due;
      const Floats ulps = error * (Floats)(kExponent - binade);  // That is 2 / binade.
      store(ulps_ + i, ulps);
      total += ulps;
      top = larger(top, ulps);
      top_error = larger(top_error, error);
      top_size = larger(top_size, size);
      least_size = smaller((Floats)((Mask)size - 1), least_size);  // Zero becomes a NaN.
    }
    above_ = sum(above), below_ = sum(below), ulp_sum_ = sum(total);
    top_ulps_ = peak(top), top_error_ = peak(top_error);
    const double most = kSixteenBits ? std::fmin(limits_.largest, kHuge) : limits_.largest;
    return ulp_sum_ < kInfinity && !bits((top_size > splat(most)) | (least_size < splat(kTiny)));
  }

  bool measure_shares() {
    const Floats guard = splat(limits_.guard), small = splat(limits_.small);
    const Floats allowance = splat(limits_.allowance), floor = splat(limits_.floor);
    const uintptr_t next = ahead(in_.expected, kFloat64) + kTile * 4;
    Floats squares = {}, total = {}, top = {}, top_normal = {}, top_excess = {};
    Mask normals = {};
    for (int i = 0; i < kTile; i += kLanes) {
      prefetch(next + i * 4);
      const Floats error = magnitude(load(error_ + i)), size = magnitude(load(expected_ + i));
      const Floats relative = error / (size + guard), excess = error / (size * allowance + floor);
      const Mask normal = size > small;
      store(relative_ + i, relative);
      store(excess_ + i, excess);
      normals -= normal;
      squares += where(normal, error) * error;
      total += where(normal, relative);
      top = larger(top, relative);
      top_normal = larger(top_normal, where(normal, relative));
      top_excess = larger(top_excess, excess);
    }
    normal_ = sum(normals), squared_errors_ = sum(squares), relative_sum_ = sum(total);
    top_relative_ = peak(top), top_normal_relative_ = peak(top_normal), ratio_ = peak(top_excess);
    return squared_errors_ + relative_sum_ + ratio_ < kInfinity;
  }

  bool has_stale(const char* before) const {
    Mask found = {};
    for (int i = 0; i < kTile; i += kLanes) {
      found |= (actual(i) == load(before + 4 * i)) & (load(excess_ + i) > splat(kStaleExcess));
    }
    return bits(found);
  }

  void mark_suspects() const {
    uint8_t* const marks = in_.suspects + start_ / 8;
    for (int i = 0; i < kTile; i += 16) {
      unsigned word = 0;
#pragma GCC unroll 4
      for (int at = 0; at < 16; at += kLanes) {
        word |= bits(load(excess_ + i + at) > splat(kSuspectExcess)) << at;
      }
      marks[i / 8] = word & 0xFF;
      marks[i / 8 + 1] = word >> 8;
    }
  }

  void add_to(Totals& totals) const {
    const double ulp = 4 * limits_.unit;  // In the unit of `ulps_`.
    totals.products += products_;
    totals.actual_squares += actual_squares_;
    totals.expected_squares += expected_squares_;
    totals.off_hundredth += count_above(relative_, 1e-2, top_relative_);
    totals.off_thousandth += count_above(relative_, 1e-3, top_relative_);
    totals.off_ten_thousandth += count_above(relative_, 1e-4, top_relative_);
    totals.above += above_;
    totals.below += below_;
    totals.normal += normal_;
    totals.squared_errors += squared_errors_;
    totals.relative += relative_sum_;
    totals.ulps += ulp_sum_ / ulp;
    totals.ulps_failing += count_above(ulps_, limits_.ulps * ulp, top_ulps_);
    raise_to(totals.max_error, top_error_);
    raise_to(totals.max_relative, top_normal_relative_);
    raise_to(totals.max_ulps, top_ulps_ / ulp);
    raise_to(totals.ratio, ratio_ / kSuspectExcess);
    if (normal_ == kTile) {
      totals.relative_failing += count_above(relative_, limits_.relative, top_relative_);
    } else {
      add_by_size(totals);
    }
  }

  // Small values fail by their absolute error, and the others by their relative one.
  void add_by_size(Totals& totals) const {
    const Floats small = splat(limits_.small), relative = splat(limits_.relative);
    const Floats benchmark = splat(limits_.benchmark_absolute), absolute = splat(limits_.absolute);
    Mask small_off = {}, small_failing = {}, failing = {};
    for (int i = 0; i < kTile; i += kLanes) {
      const Mask is_small = magnitude(load(expected_ + i)) <= small;
      const Floats error = where(is_small, magnitude(load(error_ + i)));
      small_off -= error > benchmark;
      small_failing -= error > absolute;
      failing -= ~is_small & (load(relative_ + i) > relative);
    }
    totals.small_off += sum(small_off);
    totals.small_failing += sum(small_failing);
    totals.relative_failing += sum(failing);
  }

  // The gaps keep the arrays from lying a multiple of 4 KiB apart, where loads wait for stores.
  static constexpr int kRoom = kTile + 16;
  alignas(64) float singles_[kRoom], old_[kRoom], expected_[kRoom], error_[kRoom];
  alignas(64) float ulps_[kRoom], relative_[kRoom], excess_[kRoom];
  const Operands in_;
  const Limits limits_;
  int64_t start_ = 0;
  const char* actual_ = nullptr;
  double products_ = 0, actual_squares_ = 0, expected_squares_ = 0, squared_errors_ = 0;
  double above_ = 0, below_ = 0, normal_ = 0, ulp_sum_ = 0, relative_sum_ = 0;
  float top_ulps_ = 0, top_error_ = 0, top_relative_ = 0, top_normal_relative_ = 0, ratio_ = 0;
};

template <bool kSixteenBits>
int64_t add_tiles_of(const Operands& in, const Limits& limits, Totals& totals) {
  Tile<kSixteenBits> tile(in, limits);
  int64_t start = 0;
  for (; start + kTile <= in.size; start += kTile) {
    if (!tile.add(start, totals)) add_elements(in, limits, start, start + kTile, totals);
  }
  return start;
}

// Returns how many elements it has added.
int64_t add_tiles(const Operands& in, const Limits& limits, Totals& totals) {
  if (limits.unit < kSingleUnit) return 0;
  if (limits.unit == kSingleUnit) return add_tiles_of<false>(in, limits, totals);
  return add_tiles_of<true>(in, limits, totals);
}
