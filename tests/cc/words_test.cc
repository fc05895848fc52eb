#include <doctest/doctest.h>

#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "cc/word2vec/class_sampler.h"
#include "cc/word2vec/class_tree.h"
#include "cc/word2vec/contexts.h"
#include "cc/word2vec/logistic_loss.h"
#include "cc/word2vec/word_index.h"

namespace tf_ps::word2vec {
namespace {

TEST_CASE("aliases give each class its share") {
  std::vector<double> weights(1000);
  double total = 0;
  for (size_t i = 0; i < weights.size(); ++i) total += weights[i] = std::pow(1.0 + i, -1.5);
  std::vector<Alias> aliases(weights.size());
  BuildAliases(weights.data(), weights.size(), aliases.data());
  std::vector<double> shares(weights.size());
  for (size_t i = 0; i < aliases.size(); ++i) {
    shares[i] += aliases[i].stay * 0x1p-32;
    shares[aliases[i].other] += 1 - aliases[i].stay * 0x1p-32;
  }
  for (size_t i = 0; i < shares.size(); ++i) {
    CHECK(shares[i] / 1000 / (weights[i] / total) == doctest::Approx(1).epsilon(1e-6));
  }
}

TEST_CASE("any bytes are counted, encoded and windowed within their buffers") {
  std::mt19937 random(1);
  const std::string alphabet = "ab \n\xC2\xA0\xE2\x80\x83\xEF\xBB\xBF";
  WordIndex index;
  int64_t words = 0;
  for (int round = 0; round < 3000; ++round) {
    std::vector<char> text(random() % 40);
    for (char& c : text) c = alphabet[random() % alphabet.size()];
    index.Count({text.data(), text.size()});
    std::vector<int32_t> numbers(text.size());
    numbers.resize(index.Encode({text.data(), text.size()}, numbers.data()));
    for (int64_t place = 0; place < int64_t(numbers.size()); ++place) {
      words += numbers[place] != kLineEnd;
      int32_t radius = 3, context[6];
      FillContexts(numbers.data(), numbers.size(), &place, &radius, 1, 3, context);
    }
  }
  for (const int64_t count : index.counts()) words -= count;
  CHECK(words == 0);
  CHECK(index.size() > 1024);
}

TEST_CASE("threads share a batch's decisions, loss and gradient") {
  constexpr size_t kClasses = 50, kExamples = 5000, kDim = 43;
  std::vector<int64_t> values(kExamples), splits(kExamples + 1);
  for (size_t i = 0; i < kExamples; ++i) values[i] = i % 9 ? i % kClasses : kNoLabel;
  const Labels labels{values.data(), kExamples, 1};
  std::vector<int32_t> links(2 * kClasses - 1), depths(kClasses);
  BuildHuffmanTree(std::vector<double>(kClasses, 1).data(), kClasses, links.data(), depths.data());

  auto check = [&](const auto& source, auto... seed) {
    source.Split(labels, splits.data());
    const size_t count = splits.back();
    std::vector<int64_t> keys(count);
    const auto answers = std::make_unique<bool[]>(count);
    source.Write(labels, splits.data(), seed..., {keys.data(), answers.get()});
    const std::vector<int32_t> index(keys.begin(), keys.end());
    // With rows of zeros each decision costs ln 2, and its slope is a half.
    const std::vector<float> inputs(kExamples * kDim, 2), rows(kClasses * (1 + kDim));
    const LogisticBatch batch{{index.data(), nullptr, count, kExamples, splits.data()},
                              inputs.data(),
                              kDim,
                              kClasses,
                              true};
    batch.Check();
    std::vector<float> losses(kExamples), slopes(count), d_inputs(inputs.size());
    std::vector<float> d_rows(rows.size(), NAN), expected(kClasses), ones(kExamples, 1);
    LogisticLoss(batch, {rows.data(), answers.get(), nullptr, 40}, losses.data(), slopes.data(),
                 d_inputs.data());
    LogisticRowGradient(batch, slopes.data(), ones.data(), d_rows.data());
    CHECK(losses[1] == doctest::Approx(std::log(2) * (splits[2] - splits[1])));
    for (size_t i = 0; i < count; ++i) expected[index[i]] += answers[i] ? -0.5 : 0.5;
    for (size_t i = 0; i < d_rows.size(); ++i) {
      REQUIRE(d_rows[i] == expected[i / (1 + kDim)] * (i % (1 + kDim) ? 2 : 1));
    }
  };
  check(ClassTree{links.data(), depths.data(), kClasses});
  check(ClassSampler{nullptr, kClasses, 5}, 7);
}

}  // namespace
}  // namespace tf_ps::word2vec
