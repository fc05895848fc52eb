#include "cc/embedding/merge.h"

#include <cmath>

#include "cc/embedding/key_set.h"

namespace tf_ps {
namespace {

float Factor(const OptimizerSettings& optimizer, const Contribution& part, float loss_scale) {
  return (optimizer.kind == OptimizerSettings::Kind::kShowAdagrad ? part.examples : 1) / loss_scale;
}

// Calls `put(i, column, value)` for each scaled gradient of each key that `wanted(i)`.
template <class Wanted, class Put>
void ForEachScaled(const Settings& settings, const Contribution& part, float loss_scale,
                   Wanted wanted, Put put) {
  const float deep = Factor(settings.optimizer, part, loss_scale);
  const float wide = Factor(settings.wide_optimizer, part, loss_scale);
  const size_t first = settings.wide;
  Vectorised(settings.dim, [&, part](size_t dim) {
    for (size_t i = 0; i < part.count; ++i) {
      if (!wanted(i)) continue;
      const float* vector = part.gradients + (i + 1) * part.stride - dim;
      if (first) put(i, 0, vector[-1] * wide);
      TF_PS_INDEPENDENT
      for (size_t j = 0; j < dim; ++j) put(i, first + j, vector[j] * deep);
    }
  });
}

template <class T, class From>
void CopyInto(Buffer<T>& buffer, const From* values, size_t count) {
  buffer.resize(count);
  std::copy_n(values, count, buffer.data());
}

void Copy(const Settings& settings, const Contribution& part, float loss_scale, OwnedUpdate& out) {
  const size_t width = settings.width();
  CopyInto(out.keys, part.keys, part.count);
  CopyInto(out.counts, part.counts, 2 * part.count);
  if (part.slots) CopyInto(out.slots, part.slots, part.count);
  out.gradients.resize(part.count * width);
  ForEachScaled(
      settings, part, loss_scale, [](size_t) { return true; },
      [to = out.gradients.data(), width](size_t i, size_t j, float g) { to[i * width + j] = g; });
}

// The keys, by their numbers, that an index has more than once.
struct Repeats {
  Repeats(const Buffer<int32_t>& index, size_t distinct) : places(distinct, -1) {
    int32_t seen = 0;  // keys are numbered as they appear
    for (const int32_t number : index) {
      if (number == seen) {
        ++seen;
      } else if (number != kPadding && places[number] < 0) {
        places[number] = keys.size();
        keys.push_back(number);
      }
    }
  }

  Buffer<int32_t> keys;
  Buffer<int32_t> places;  // of every key among those, or -1
};

void Sum(const Settings& settings, const std::vector<Contribution>& parts, float loss_scale,
         OwnedUpdate& out) {
  const size_t width = settings.width();
  size_t total = 0;
  for (const Contribution& part : parts) total += part.count;
  KeySet keys(settings.has_padding ? std::optional(settings.padding_id) : std::nullopt, total);
  Buffer<int32_t> all(total);
  int32_t* index = all.data();
  for (const Contribution& part : parts) {
    keys.Add(part.keys, part.count, std::exchange(index, index + part.count));
  }
  if (parts.size() == 1 && keys.size() == total) return Copy(settings, parts[0], loss_scale, out);

  CopyInto(out.keys, keys.keys(), keys.size());
  // In double, the order of the parts all but never shows, and counting does not stop at 2^24. Most
  // keys occur once, and need no such sum.
  const Repeats repeats(all, keys.size());
  Buffer<double> sums(repeats.keys.size() * width, 0.0), counts(keys.size() * 2, 0.0);
  out.gradients.resize(keys.size() * width);
  index = all.data();
  for (const Contribution& part : parts) {
    const int32_t* const place = repeats.places.data();
    ForEachScaled(
        settings, part, loss_scale, [=](size_t i) { return index[i] >= 0 && place[index[i]] < 0; },
        [=, to = out.gradients.data()](size_t i, size_t j, float g) {
          to[index[i] * width + j] = 0 + g;  // as a sum would, this makes 0 of -0
        });
    ForEachScaled(
        settings, part, loss_scale, [=](size_t i) { return index[i] >= 0 && place[index[i]] >= 0; },
        [=, to = sums.data()](size_t i, size_t j, float g) {
          to[place[index[i]] * width + j] += g;
        });
    if (part.slots) out.slots.resize(keys.size(), -1);
    for (size_t i = 0; i < part.count; ++i) {
      if (index[i] == kPadding) continue;
      counts[2 * index[i]] += part.counts[2 * i];
      counts[2 * index[i] + 1] += part.counts[2 * i + 1];
      if (part.slots && part.slots[i] != -1) out.slots[index[i]] = part.slots[i];
    }
    index += part.count;
  }
  for (size_t i = 0; i < repeats.keys.size(); ++i) {
    std::copy_n(&sums[i * width], width, &out.gradients[repeats.keys[i] * width]);
  }
  CopyInto(out.counts, counts.data(), counts.size());
}

// As Keras does for a variable: the norm is that of the whole step's gradient for these columns.
void ClipNorm(float limit, size_t first, size_t end, size_t width, Buffer<float>& gradients) {
  if (limit == kInfinity) return;
  auto for_each = [&](auto visit) {
    for (size_t row = 0; row < gradients.size(); row += width) {
      for (size_t j = first; j < end; ++j) visit(gradients[row + j]);
    }
  };
  double squares = 0;
  for_each([&](double g) { squares += g * g; });
  const float factor = limit / std::max<double>(std::sqrt(squares), limit);
  for_each([&](float& g) { g *= factor; });
}

}  // namespace

bool Merge(const Settings& settings, const std::vector<Contribution>& parts, float loss_scale,
           OwnedUpdate& update) {
  FlushSubnormals flush;
  if (parts.size() == 1 && parts[0].distinct) {
    Copy(settings, parts[0], loss_scale, update);
  } else {
    Sum(settings, parts, loss_scale, update);
  }
  if (!AllFinite(update.gradients.data(), update.gradients.size())) return false;
  const size_t width = settings.width();
  ClipNorm(settings.wide_optimizer.clipnorm, 0, settings.wide, width, update.gradients);
  ClipNorm(settings.optimizer.clipnorm, settings.wide, width, width, update.gradients);
  return true;
}

}  // namespace tf_ps
