#include "cc/parsers/fingerprint.h"

#include <utility>

#include "cc/parsers/words.h"

namespace tf_ps::parsers {
namespace {

constexpr uint64_t kPrime0 = 0xc3a5c85c97cb3127;
constexpr uint64_t kPrime1 = 0xb492b66fbe98f273;
constexpr uint64_t kPrime2 = 0x9ae16a3b2f90404f;

uint64_t Rotate(uint64_t x, int bits) { return x >> bits | x << (64 - bits); }
uint64_t Fold(uint64_t x) { return x ^ x >> 47; }

uint64_t Combine(uint64_t first, uint64_t second, uint64_t factor) {
  return Fold((second ^ Fold((first ^ second) * factor)) * factor) * factor;
}

uint64_t UpTo16(const char* text, size_t size, uint64_t factor) {
  if (size >= 8) {
    const uint64_t head = Load(text) + kPrime2, tail = Load(text + size - 8);
    return Combine(Rotate(tail, 37) * factor + head, (Rotate(head, 25) + tail) * factor, factor);
  }
  if (size >= 4) {
    return Combine(size + (Load<uint32_t>(text) << 3), Load<uint32_t>(text + size - 4), factor);
  }
  if (size == 0) return kPrime2;
  const uint64_t front = Load<uint8_t>(text) + (Load<uint8_t>(text + size / 2) << 8);
  const uint64_t back = size + (Load<uint8_t>(text + size - 1) << 2);
  return Fold(front * kPrime2 ^ back * kPrime0) * kPrime2;
}

uint64_t UpTo64(const char* text, size_t size, uint64_t factor) {
  const char* end = text + size;
  const uint64_t head = Load(text) * (size <= 32 ? kPrime1 : kPrime2), second = Load(text + 8);
  const uint64_t tail = Load(end - 8) * factor;
  const uint64_t outer = Rotate(head + second, 43) + Rotate(tail, 30) + Load(end - 16) * kPrime2;
  const uint64_t ends = Combine(outer, head + Rotate(second + kPrime2, 18) + tail, factor);
  if (size <= 32) return ends;

  const uint64_t third = Load(text + 16) * factor, fourth = Load(text + 24);
  const uint64_t inner = (outer + Load(end - 32)) * factor;
  return Combine(Rotate(third + fourth, 43) + Rotate(inner, 30) + (ends + Load(end - 24)) * factor,
                 third + Rotate(fourth + head, 18) + inner, factor);
}

// The state for texts above 64 bytes, which takes them 64 at a time.
class LongHash {
 public:
  static uint64_t Of(const char* text, size_t size) {
    LongHash state(text);
    for (size_t at = 0; at + 64 < size; at += 64) state.Absorb(text + at, kPrime1, 1);
    return state.Finish(text + size - 64, (size - 1) % 64);
  }

 private:
  struct Lane {
    uint64_t low = 0, high = 0;
  };
  static constexpr uint64_t kSeed = 81;

  explicit LongHash(const char* text)
      : x_(kSeed * kPrime2 + Load(text)),
        y_(kSeed * kPrime1 + 113),
        z_(Fold(y_ * kPrime2 + 113) * kPrime2) {}

  static Lane Stir(const char* half, uint64_t low, uint64_t high) {
    const uint64_t start = low + Load(half), last = Load(half + 24);
    const uint64_t sum = start + Load(half + 8) + Load(half + 16);
    return {sum + last, Rotate(high + start + last, 21) + Rotate(sum, 44) + start};
  }

  void Absorb(const char* block, uint64_t factor, uint64_t carry) {
    x_ = (Rotate(x_ + y_ + left_.low + Load(block + 8), 37) * factor) ^ (right_.high * carry);
    y_ = Rotate(y_ + left_.high + Load(block + 48), 42) * factor + left_.low * carry +
         Load(block + 40);
    z_ = Rotate(z_ + right_.low, 33) * factor;
    left_ = Stir(block, left_.high * factor, x_ + right_.low);
    right_ = Stir(block + 32, z_ + right_.high, y_ + Load(block + 16));
    std::swap(x_, z_);
  }

  uint64_t Finish(const char* last_block, size_t remainder) {
    const uint64_t factor = kPrime1 + (z_ & 0xff) * 2;
    right_.low += remainder;
    left_.low += right_.low;
    right_.low += left_.low;
    Absorb(last_block, factor, 9);
    return Combine(Combine(left_.low, right_.low, factor) + Fold(y_) * kPrime0 + z_,
                   Combine(left_.high, right_.high, factor) + x_, factor);
  }

  uint64_t x_, y_, z_;
  Lane left_, right_;
};

}  // namespace

uint64_t Fingerprint(std::string_view text) {
  const uint64_t factor = kPrime2 + 2 * text.size();
  if (text.size() <= 16) return UpTo16(text.data(), text.size(), factor);
  if (text.size() <= 64) return UpTo64(text.data(), text.size(), factor);
  return LongHash::Of(text.data(), text.size());
}

}  // namespace tf_ps::parsers
