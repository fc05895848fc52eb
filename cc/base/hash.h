// Where a key lives, and every random draw. Stored tables and the protocol depend on all of it.
#ifndef CC_BASE_HASH_H_
#define CC_BASE_HASH_H_

#include <cstddef>
#include <cstdint>

namespace tf_ps {

// The SplitMix64 finaliser: a bijection, so distinct keys have distinct hashes.
constexpr uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Equal ranges of the top bits choose the server. The table uses the bits below them.
constexpr uint32_t ServerOf(uint64_t key, uint32_t servers) {
  return ((Mix(key) >> 32) * servers) >> 32;
}

constexpr size_t kShards = 64;
constexpr size_t ShardOf(uint64_t hash) { return hash % kShards; }

enum class Purpose : uint64_t { kVector = 1, kWide, kAdmission, kRounding, kEviction };

// Random bits that are a pure function of their arguments.
constexpr uint64_t Draw(Purpose purpose, uint64_t seed, uint64_t key, uint64_t count = 0) {
  constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
  return Mix(Mix(key ^ Mix(seed + kGolden * static_cast<uint64_t>(purpose))) + kGolden * count);
}

// The i-th 32 bits that follow from one draw. In 32-bit arithmetic, so that it vectorises.
constexpr uint32_t Expand(uint64_t draw, uint32_t i) {
  uint32_t x = static_cast<uint32_t>(draw) + i * 0x9E3779B9u;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x ^= static_cast<uint32_t>(draw >> 32);
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

// Uniform on [0, 1).
constexpr float Unit(uint32_t bits) { return static_cast<int32_t>(bits >> 8) * 0x1p-24f; }

}  // namespace tf_ps

#endif  // CC_BASE_HASH_H_
