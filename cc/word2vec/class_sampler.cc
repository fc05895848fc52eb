#include "cc/word2vec/class_sampler.h"

#include <numeric>
#include <vector>

#include "cc/base/hash.h"
#include "cc/word2vec/pieces.h"

namespace tf_ps::word2vec {
namespace {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

int64_t DrawClass(const ClassSampler& sampler, uint64_t bits) {
  // The whole part chooses the class, and the fraction is the coin.
  const auto scaled = static_cast<unsigned __int128>(bits) * static_cast<uint64_t>(sampler.classes);
  const uint64_t landed = scaled >> 64;
  if (!sampler.aliases) return landed;
  const Alias alias = sampler.aliases[landed];
  // No branch: the coin cannot be predicted.
  const uint64_t stays = -uint64_t{static_cast<uint32_t>(scaled >> 32) < alias.stay};
  return (landed & stays) | (alias.other & ~stays);
}

}  // namespace

void BuildAliases(const double* weights, size_t classes, Alias* aliases) {
  Require(classes < size_t{1} << 32, "sampling by count takes fewer than 2^32 classes");
  const double mean = std::accumulate(weights, weights + classes, 0.0) / classes;
  std::vector<double> shares(classes);
  std::vector<uint32_t> light, heavy;
  for (uint32_t i = 0; i < classes; ++i) {
    shares[i] = weights[i] / mean;
    (shares[i] < 1 ? light : heavy).push_back(i);
    aliases[i] = {0, i};  // what rounding leaves unpaired is its own alias
  }
  while (!light.empty() && !heavy.empty()) {
    const uint32_t taker = light.back(), giver = heavy.back();
    light.pop_back();
    aliases[taker] = {static_cast<uint32_t>(shares[taker] * 0x1p32), giver};
    shares[giver] = (shares[giver] - 1) + shares[taker];
    if (shares[giver] >= 1) continue;
    heavy.pop_back();
    light.push_back(giver);
  }
}

void ClassSampler::Split(const Labels& labels, int64_t* splits) const {
  SplitDecisions(labels, classes, [&](int64_t) { return 1 + negatives; }, splits);
}

void ClassSampler::Write(const Labels& labels, const int64_t* splits, uint64_t seed,
                         Decisions out) const {
  InPieces(labels.examples, splits[labels.examples], [&](size_t first, size_t end) {
    const ClassSampler sampler = *this;  // a copy, which the stores cannot alias
    int64_t* key = out.keys + splits[first];
    bool* answer = out.answers + splits[first];
    std::fill_n(answer, splits[end] - splits[first], false);
    for (size_t i = first * labels.per_example; i < end * labels.per_example; ++i) {
      const int64_t label = labels.values[i];
      if (label == kNoLabel) continue;
      *key++ = label;
      *answer = true;
      answer += 1 + sampler.negatives;
      uint64_t state = Mix(Mix(seed + kGolden * i) ^ label);
      for (int64_t j = 0; j < sampler.negatives; ++j) {
        if (!sampler.given) {
          *key++ = DrawClass(sampler, Mix(state += kGolden));
        } else {
          CheckClass("the negative", *key++ = given[i * sampler.negatives + j], sampler.classes);
        }
      }
    }
  });
}

}  // namespace tf_ps::word2vec
