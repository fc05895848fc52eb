#ifndef CC_TABLE_UPDATE_ADMISSION_H_
#define CC_TABLE_UPDATE_ADMISSION_H_

#include <algorithm>
#include <cmath>
#include <optional>

#include "cc/base/hash.h"
#include "cc/table/rows/row.h"

namespace tf_ps {

// Whether a key that has no row gets one from a push of `show` occurrences.
inline bool DeservesRow(const Settings& settings, uint64_t key, float show, uint64_t step) {
  if (settings.admission.kind != Admission::Kind::kProbability) return true;
  const double chance = 1 - std::pow(1 - settings.admission.threshold, show);
  return (Draw(Purpose::kAdmission, settings.seed, key, step) >> 11) * 0x1p-53 < chance;
}

// What a row with these totals has earned.
inline Stage EarnedStage(const Settings& settings, double show, double click) {
  const Admission& admission = settings.admission;
  if (admission.kind == Admission::Kind::kCount && show < admission.threshold) {
    return Stage::kCounted;
  }
  if (admission.kind == Admission::Kind::kScore &&
      settings.score.Of(show, click) < static_cast<float>(admission.threshold)) {
    return Stage::kWide;
  }
  return Stage::kFull;
}

// The stage of a key after a push, or none if it still has no row. `row` may be null.
inline std::optional<Stage> StageAfterPush(const Settings& settings, uint64_t key, const Row* row,
                                           float show, float click, uint64_t step) {
  if (row) {
    const Counts counts = CountsOf(*row, settings.counts);
    return std::max(row->stage, EarnedStage(settings, counts.show + show, counts.click + click));
  }
  if (DeservesRow(settings, key, show, step)) return EarnedStage(settings, show, click);
  return std::nullopt;
}

}  // namespace tf_ps

#endif  // CC_TABLE_UPDATE_ADMISSION_H_
