// Runs every variant on the cases in a file, where Python cannot: under sanitizers or an emulator.
#include <cassert>
#include <cstdio>
#include <memory>

#include "../../native/comparison.h"

// Each array ends where its allocation does, and starts at an odd address.
static std::unique_ptr<char[]> take(FILE* file, size_t size) {
  std::unique_ptr<char[]> bytes(new char[size + 1]);
  const size_t got = std::fread(bytes.get() + 1, 1, size, file);
  assert(got == size);
  return bytes;
}

int main(int, char** words) {
  FILE* file = std::fopen(words[1], "rb");
  int64_t head[2];  // The size, and the kind.
  Limits limits;
  while (std::fread(head, sizeof head, 1, file) && std::fread(&limits, sizeof limits, 1, file)) {
    const int64_t size = head[0], bytes = (size + 7) / 8;
    const Kind kind = static_cast<Kind>(head[1]);
    const int width = kind == kFloat64 ? 8 : kind == kFloat32 ? 4 : 2;
    const auto actual = take(file, size * width), before = take(file, size * width);
    const auto expected = take(file, size * 8);
    for (int variant = 0; probe_variant(variant); ++variant) {
      std::unique_ptr<uint8_t[]> marks(new uint8_t[bytes]());
      const Operands in{&actual[1], &before[1], &expected[1], marks.get(), size, kind, kind};
      union { Totals totals; double figures[sizeof(Totals) / sizeof(double)]; } out;
      probe_compare(variant, &in, &limits, &out.totals);
      std::printf("%s ", probe_variant(variant));
      for (double figure : out.figures) std::printf("%.17g ", figure);
      for (int64_t i = 0; i < bytes; ++i) std::printf("%02x", marks[i]);
      std::puts("");
    }
  }
  std::fclose(file);
}
