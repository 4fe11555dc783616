// The vector code. comparison.cpp includes it once for each instruction set, after defining the
// types `Floats` and `Doubles`, and the functions `from_half`, `from_bfloat`, `widened`,
// `narrowed`, `store_narrowed`, `larger`, `smaller`, `bits` and `compressed`.
//
// Memory is read once, a tile at a time. Differences and the cosine's sums are taken in float64.
// The rest is float32, which has twice the lanes, so those figures are good to six digits.
//
// NaNs and infinities that are right, as masks leave them, are counted, and the tile's other
// elements are packed together. A tile with a wrong one, or with values beyond float32, is left to
// `add_elements`.

constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kGroup = kLanes < 8 ? 16 : 2 * kLanes;  // No loop takes more elements at once.
using Mask = decltype(Floats{} > Floats{});  // A lane that is true is -1.
typedef uint32_t Words __attribute__((vector_size(sizeof(Floats))));

inline Floats splat(double value) { return static_cast<float>(value) - Floats{}; }
inline Floats magnitude(Floats value) { return (Floats)((Mask)value & INT32_MAX); }
inline Mask is_nan(Floats value) { return value != value; }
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
#pragma GCC unroll 16
  for (unsigned lane = 1; lane < sizeof lanes / sizeof total; ++lane) total += lanes[lane];
  return total;
}

inline float peak(Floats lanes) {
  float top = lanes[0];
#pragma GCC unroll 16
  for (int lane = 1; lane < kLanes; ++lane) top = lanes[lane] > top ? lanes[lane] : top;
  return top;
}

// Returns the tile at `start` as float32, or null if that would change a value.
inline const char* as_singles(const void* array, Kind kind, int64_t start, float* buffer) {
  const char* from = address(array, kind, start);
  if (kind == kFloat32) return from;
  if (kind == kFloat16) {
#pragma GCC unroll 4
    for (int i = 0; i < kTile; i += kLanes) store(buffer + i, from_half(from + 2 * i));
  } else if (kind == kBfloat16) {
#pragma GCC unroll 4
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

template <bool kSixteenBits>
class Tile {
 public:
  Tile(const Operands& in, const Limits& limits) : in_(in), limits_(limits) {}

  // Returns false, having added nothing, if the tile needs float64.
  bool add(int64_t start, Totals& totals) {
    start_ = start;
    actual_ = as_singles(in_.actual, in_.actual_kind, start, singles_);
    if (!actual_) return false;
    doubles_ = address(in_.expected, kFloat64, start);
    // A tile is mostly like the one before it, so the likelier way is tried first.
    if ((is_packed() || !subtract()) && !(pack() && subtract())) return false;
    if (!measure_ulps() || !measure_shares()) return false;
    if (in_.before && !totals.stale && ratio_ > kStaleExcess) {
      const char* before = as_singles(in_.before, in_.before_kind, start, old_);
      if (!before) return false;
      totals.stale = has_stale(is_packed() ? packed_before(before) : before);
    }
    if (ratio_ > kSuspectExcess) is_packed() ? mark_packed_suspects() : mark_suspects();
    add_to(totals);
    return true;
  }

 private:
  Floats actual(int i) const { return load(actual_ + 4 * i); }

  bool is_packed() const { return finite_ < kTile; }

  // Each loop asks for its share of a later tile. Beyond the array, a prefetch does no harm.
  uintptr_t ahead(const void* array, Kind kind) const {
    return reinterpret_cast<uintptr_t>(array) + (start_ + 2 * kTile) * width(kind);
  }

  // Packs the output's finite elements, and their references. Returns whether each other one is
  // what its reference rounds to. The zeros that fill the last group add to no figure.
  bool pack() {
    const char *const expected = doubles_, *const actual = actual_;
    const uintptr_t next = ahead(in_.expected, kFloat64);
    const Floats overflow = splat(overflow_);
    Mask wrong = {};
    int64_t count = 0;
#pragma GCC unroll 2
    for (size_t i = 0; i < kTile; i += kLanes) {
      prefetch(next + i * 8);
      const Floats a = load(actual + 4 * i), r = narrowed(expected + 8 * i);
      const Floats along = (Floats)((Mask)r ^ ((Mask)a & INT32_MIN));  // In the direction of `a`.
      const Mask finite = magnitude(a) < splat(kInfinity);
      wrong |= (~finite & (along < overflow)) | (is_nan(a) ^ is_nan(r));
      const size_t kept = kept_[i / kLanes] = bits(finite);
      store(singles_ + count, compressed(a, kept));
#pragma GCC unroll 2
      for (int at = 0; at < kLanes; at += kLanes / 2) {
        const size_t half = at ? kept >> at : kept & ((1 << kLanes / 2) - 1);
        const Doubles some = compressed(load<Doubles>(expected + 8 * (i + at)), half);
        std::memcpy(packed_doubles_ + count, &some, sizeof some);
        count += __builtin_popcountll(half);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; i += kLanes / 2) {
      std::memset(singles_ + count + i, 0, sizeof(Floats) / 2);
      std::memset(packed_doubles_ + count + i, 0, sizeof(Doubles));
    }
    actual_ = reinterpret_cast<const char*>(singles_);
    doubles_ = reinterpret_cast<const char*>(packed_doubles_);
    finite_ = count, length_ = (count + kGroup - 1) / kGroup * kGroup;
    return !bits(wrong);
  }

  const char* packed_before(const char* before) {
    for (int i = 0, count = 0; i < kTile; i += kLanes) {
      store(old_ + count, compressed(load(before + 4 * i), kept_[i / kLanes]));
      count += __builtin_popcount(kept_[i / kLanes]);
    }
    return reinterpret_cast<const char*>(old_);
  }

  bool subtract() {
    const char* const expected = doubles_;
    const char* const actual = actual_;
    const uintptr_t next = ahead(in_.actual, in_.actual_kind);
    const int step = width(in_.actual_kind);
    Doubles products[2] = {}, actuals[2] = {}, expecteds[2] = {};
#pragma GCC unroll 2
    for (int i = 0; i < length_; i += kLanes) {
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

  // Masks also hold the format's least value. Rounding so large a bfloat16 takes more steps.
  bool measure_ulps() {
    const bool may_be_huge = limits_.largest > kHuge && expected_squares_ > kHuge * kHuge;
    return kSixteenBits && may_be_huge ? measure_ulps<true>() : measure_ulps<false>();
  }

  template <bool kHugeBfloats>
  bool measure_ulps() {
    const Floats smallest_normal = splat(limits_.smallest_normal), guard = splat(limits_.guard);
    const Floats shifts = splat(limits_.unit * (3 << 23));
    const uintptr_t next = ahead(in_.expected, kFloat64);
    Floats total = {}, top = {}, top_error = {}, top_size = {}, least_size = splat(1);
    Mask above = {}, below = {};
#pragma GCC unroll 2
    for (int i = 0; i < length_; i += kLanes) {
      prefetch(next + i * 4);
      Floats due = load(expected_ + i);
      const Floats error = magnitude(load(error_ + i)), size = magnitude(due);
      const Mask binade = (Mask)larger(size, smallest_normal) & kExponent;
      if (kHugeBfloats) {
        due = (Floats)(((Words)due + 0x7FFF + ((Words)due >> 16 & 1)) & 0xFFFF0000);
      } else if (kSixteenBits) {
        due = (due + (Floats)binade * shifts) - (Floats)binade * shifts;
      }
      above -= actual(i) > due;
      below -= actual(i) < due;
      const Floats ulps = error * (Floats)(kExponent - binade);  // That is 2 / binade.
      store(ulps_ + i, ulps);
      store(relative_ + i, error / (size + guard));  // Two divisions in one loop would wait.
      total += ulps;
      top = larger(top, ulps);
      top_error = larger(top_error, error);
      top_size = larger(top_size, size);
      least_size = smaller((Floats)((Mask)size - 1), least_size);  // Zero becomes a NaN.
    }
    above_ = sum(above), below_ = sum(below), ulp_sum_ = sum(total);
    top_ulps_ = peak(top), top_error_ = peak(top_error), top_size_ = top_size;
    const Mask beyond = (top_size >= splat(overflow_)) | (least_size < splat(kTiny));
    return ulp_sum_ < kInfinity && !bits(beyond);
  }

  bool measure_shares() {
    const Floats small = splat(limits_.small);
    const Floats allowance = splat(limits_.allowance), floor = splat(limits_.floor);
    const uintptr_t next = ahead(in_.expected, kFloat64) + kTile * 4;
    Floats squares = {}, total = {}, top = {}, top_normal = {}, top_excess = {};
    Mask normals = {};
#pragma GCC unroll 2
    for (int i = 0; i < length_; i += kLanes) {
      prefetch(next + i * 4);
      const Floats error = magnitude(load(error_ + i)), size = magnitude(load(expected_ + i));
      const Floats relative = load(relative_ + i), excess = error / (size * allowance + floor);
      const Mask normal = size > small;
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
    for (int i = 0; i < length_; i += kLanes) {
      found |= (actual(i) == load(before + 4 * i)) & (load(excess_ + i) > splat(kStaleExcess));
    }
    return bits(found);
  }

  void mark_suspects() const {
    uint8_t* const marks = in_.suspects + start_ / 8;
    for (int i = 0; i < length_; i += 16) {
      unsigned word = 0;
#pragma GCC unroll 4
      for (int at = 0; at < 16; at += kLanes) {
        word |= bits(load(excess_ + i + at) > splat(kSuspectExcess)) << at;
      }
      marks[i / 8] = word & 0xFF;
      marks[i / 8 + 1] = word >> 8;
    }
  }

  void mark_packed_suspects() const {
    uint8_t* const marks = in_.suspects + start_ / 8;
    for (int i = 0, count = 0; i < kTile; i += kLanes) {
      unsigned kept = kept_[i / kLanes];
      unsigned found = bits(load(excess_ + count) > splat(kSuspectExcess));
      count += __builtin_popcount(kept);
      for (; found && kept; found >>= 1, kept &= kept - 1) {
        const int place = i + __builtin_ctz(kept);
        marks[place / 8] |= (found & 1) << place % 8;
      }
    }
  }

  // `top` is the largest of `values`, which mostly saves the count.
  double count_above(const float* values, double limit, float top) const {
    if (top <= limit) return 0;
    const Floats bound = splat(limit);
    Mask even = {}, odd = {};
    for (int i = 0; i < length_; i += 2 * kLanes) {
      even -= load(values + i) > bound;
      odd -= load(values + i + kLanes) > bound;
    }
    return sum(even + odd);
  }

  // No value exceeds its reference by more than the largest error, which rules out most tiles.
  void raise_max_actual(Totals& totals) const {
    const Floats bound = (top_size_ + top_error_) * splat(1 + 8 * kSingleUnit);
    if (!bits(bound > splat(totals.max_actual))) return;
    Floats even = {}, odd = {};
    for (int i = 0; i < length_; i += 2 * kLanes) {
      even = larger(even, magnitude(actual(i)));
      odd = larger(odd, magnitude(actual(i + kLanes)));
    }
    raise_to(totals.max_actual, peak(larger(even, odd)));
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
    totals.non_finite += kTile - finite_;
    totals.actual_non_finite += kTile - finite_;
    totals.normal += normal_;
    totals.squared_errors += squared_errors_;
    totals.relative += relative_sum_;
    totals.ulps += ulp_sum_ / ulp;
    totals.ulps_failing += count_above(ulps_, limits_.ulps * ulp, top_ulps_);
    raise_max_actual(totals);
    raise_to(totals.max_error, top_error_);
    raise_to(totals.max_relative, top_normal_relative_);
    raise_to(totals.max_ulps, top_ulps_ / ulp);
    raise_to(totals.ratio, ratio_ / kSuspectExcess);
    if (normal_ == finite_) {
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
    for (int i = 0; i < length_; i += kLanes) {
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
  static constexpr int kRoom = kTile + kGroup;
  alignas(64) float singles_[kRoom], old_[kRoom] = {}, expected_[kRoom], error_[kRoom];
  alignas(64) float ulps_[kRoom], relative_[kRoom], excess_[kRoom] = {};
  alignas(64) double packed_doubles_[kRoom];
  unsigned kept_[kTile / kLanes];  // A bit for each finite element.
  Floats top_size_ = {};
  const Operands in_;
  const Limits limits_;
  // From here on, a float32 rounds to infinity in the output's format.
  const double overflow_ = limits_.largest + spacing(limits_.largest, limits_) / 2;
  int64_t start_ = 0;
  int finite_ = kTile, length_ = kTile;  // The second is rounded up to whole groups.
  const char *actual_ = nullptr, *doubles_ = nullptr;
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
