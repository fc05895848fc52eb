#include "cc/table/records.h"

#include <cmath>

#include "cc/table/memory_limit.h"
#include "cc/table/retention.h"
#include "cc/table/tiering/residency.h"

namespace tf_ps {
namespace {

constexpr size_t kUpdatesOffset = sizeof(StoredHeader), kWeightsOffset = kUpdatesOffset + 8;

size_t StampsOffset(const Config& config, RecordFormat format) {
  const size_t state = config.layout.wide_state_width + config.layout.vector_state_width;
  return kWeightsOffset + 4 * (config.settings.width() + (format.with_state ? state : 0));
}

Halvings StampIn(const Config& config, const char* record, RecordFormat format) {
  Halvings stamp;
  std::memcpy(&stamp, record + StampsOffset(config, format), sizeof stamp);
  return stamp;
}

// The weights that go into the row.
const char* WeightsIn(const Config& config, const char* record, RecordFormat format) {
  return record +
         (format.with_stamps ? StampsOffset(config, format) + sizeof(Halvings) : kWeightsOffset);
}

void CheckRecord(const Config& config, const char* record, RecordFormat format, Write mode) {
  const StoredHeader row = HeaderAt(record);
  const uint64_t key = row.key;
  Require(row.stage <= Stage::kFull, "the row of key ", key, " has an unknown stage");
  Require(std::isfinite(row.counts.show) && std::isfinite(row.counts.click), "the counts of key ",
          key, " are not finite");
  if (format.with_stamps) {
    const Halvings stamp = StampIn(config, record, format);
    Require(std::isfinite(stamp.wide) && std::isfinite(stamp.vector), "the stamps of key ", key,
            " are not finite");
  }
  if (mode != Write::kAssign) return;  // a saved table comes back as it was, even a diverged one
  bool finite = true;
  for (size_t i = 0; i < config.settings.width(); ++i) {
    float weight;
    std::memcpy(&weight, WeightsIn(config, record, format) + 4 * i, 4);
    finite &= std::isfinite(weight);
  }
  Require(finite, "the weights of key ", key, " are not finite");
}

void WriteRecord(const Config& config, Shard& shard, uint64_t hash, Row* row, const char* record,
                 RecordFormat format, Write mode, Halvings stamp, float* weights) {
  const Settings& settings = config.settings;
  const RowLayout& layout = config.layout;
  const StoredHeader given = HeaderAt(record);
  const bool full = given.stage == Stage::kFull;
  if (!row) {
    row = shard.Add(hash, given.key, full);
  } else if (full != (row->stage == Stage::kFull)) {
    row = shard.Resize(hash, given.key, full);
  }
  const uint8_t marks = mode == Write::kRestore
                            ? (given.marks & kStoredMarks) | (row->marks & kUses)
                            : (row->marks | kChanged | kRewritten) & ~kUntouched;
  if (mode != Write::kAssign) SetHeader(*row, settings.counts, given);
  row->stage = given.stage;
  row->unseen_days = given.unseen_days;
  row->marks = marks;

  if (shard.stamp_bytes()) {
    SetStamp(*row, settings.wide,
             {given.stage == Stage::kCounted ? 0 : stamp.wide, full ? stamp.vector : 0});
  }

  std::memcpy(weights, WeightsIn(config, record, format), 4 * settings.width());
  if (settings.wide) config.StartWide(*row, weights[0]);
  if (full) config.StartVector(*row, settings.dim, weights + settings.wide);
  if (!format.with_state) return;
  const char* state = record + kWeightsOffset + 4 * settings.width();
  auto restore = [&](size_t offset, const char* from, size_t words) {
    if (offset) std::memcpy(row->At<char>(offset), from, 4 * words);
  };
  restore(layout.wide_updates, record + kUpdatesOffset, 1);
  restore(layout.wide_state, state, layout.wide_state_width);
  if (!full) return;
  restore(layout.vector_updates, record + kUpdatesOffset + 4, 1);
  restore(layout.vector_state, state + 4 * layout.wide_state_width, layout.vector_state_width);
}

}  // namespace

size_t RecordBytes(const Config& config, RecordFormat format) {
  return StampsOffset(config, format) +
         (format.with_stamps ? sizeof(Halvings) + 4 * config.settings.width() : 0);
}

void AppendRecord(const Table::View& table, Row& row, RecordFormat format, std::string& out) {
  const Config& config = *table.config;
  const Settings& settings = config.settings;
  const RowLayout& layout = config.layout;
  const size_t start = out.size();
  out.resize(start + RecordBytes(config, format));
  char* const record = &out[start];
  StoredHeader header = HeaderOf(row, settings.counts);
  header.marks &= kStoredMarks;
  std::memcpy(&out[start], &header, sizeof header);
  float* weights = reinterpret_cast<float*>(record + kWeightsOffset);
  float* state = weights + settings.width();
  auto copy = [&](void* to, size_t offset, size_t words) {
    if (offset && format.with_state) std::memcpy(to, row.At<char>(offset), 4 * words);
  };
  if (settings.wide && row.stage != Stage::kCounted) {
    weights[0] = *row.At<float>(layout.wide);
    copy(record + kUpdatesOffset, layout.wide_updates, 1);
    copy(state, layout.wide_state, layout.wide_state_width);
  }
  if (row.stage == Stage::kFull) {
    LoadVector(settings.precision, row.At<char>(layout.vector), settings.dim,
               weights + settings.wide);
    copy(record + kUpdatesOffset + 4, layout.vector_updates, 1);
    if (format.with_state) {
      copy(state + layout.wide_state_width, layout.vector_state, layout.vector_state_width);
    }
  }
  const Halvings now = table.rows->halvings(), stamp = now ? StampOf(row, settings.wide) : now;
  if (format.with_stamps) {
    char* stamps = record + StampsOffset(config, format);
    std::memcpy(stamps, &stamp, sizeof stamp);
    std::memcpy(stamps + sizeof stamp, weights, 4 * settings.width());
  }
  if (now) {
    FlushSubnormals as_in_a_pull;
    DecayFactors(now - stamp, settings.wide).Apply(weights, settings.wide, settings.dim);
  }
}

uint64_t Scan(Rows& rows, uint64_t cursor, uint64_t end, size_t limit,
              const std::function<void(Row&)>& visit) {
  Require(cursor <= end && end <= kEndOfScan && limit > 0,
          "a scan's cursor or limit is out of range");
  // A few thousand rows to a lock: requests wait little, and the rows are still cached when
  // visited.
  // On disk a range is spread over many segments, and must be longer to be read in large pieces.
  constexpr size_t kRowsPerLock = 2048, kColdRowsPerLock = 32768;
  for (size_t seen = 0; seen < limit && cursor < end;) {
    const uint64_t first = static_cast<uint32_t>(cursor);
    uint64_t last = std::min<uint64_t>(first + end - cursor - 1, ~0u);
    rows.shards[cursor >> 32].LetOthersIn();
    rows.Visiting(rows.shards[cursor >> 32], [&](Shard& shard) {
      const uint64_t wanted =
          std::min(limit - seen, shard.cold() ? kColdRowsPerLock : kRowsPerLock);
      const uint64_t span = (wanted << 32) / (shard.size() + shard.cold_rows() + 1);
      last = std::min(last, first + span);
      const std::vector<Row*> found = shard.RowsBetween(first, last);
      for (size_t i = 0; i < found.size(); ++i) {
        if (i + 8 < found.size()) PrefetchBytes(found[i + 8], 192);
        visit(*found[i]);
      }
      seen += found.size();
      if (!shard.cold()) return;
      std::vector<ColdRef> refs;
      shard.cold()->Find(first, last, refs);
      seen += refs.size();
      shard.cold()->Visit(std::move(refs), visit);
    });
    cursor += last - first + 1;
  }
  return cursor;
}

std::string ReadRecords(const Table& table, const uint64_t* keys, size_t count,
                        RecordFormat format) {
  const Table::View now = table.view();
  std::array<std::vector<uint64_t>, kShards> by_shard;
  std::array<std::vector<size_t>, kShards> places;
  for (size_t i = 0; i < count; ++i) {
    by_shard[ShardOf(Mix(keys[i]))].push_back(keys[i]);
    places[ShardOf(Mix(keys[i]))].push_back(i);
  }
  std::string found;
  std::vector<size_t> starts(count, std::string::npos);
  for (size_t number = 0; number < kShards; ++number) {
    auto append = [&](size_t i, Row& row) {
      starts[places[number][i]] = found.size();
      AppendRecord(now, row, format, found);
    };
    Shard& shard = now.rows->shards[number];
    const std::vector<uint64_t>& wanted = by_shard[number];
    if (wanted.empty()) continue;
    std::lock_guard lock(shard);
    for (size_t i = 0; i < wanted.size(); ++i) {
      shard.Settle(wanted[i]);
      if (Row* row = shard.Find(Mix(wanted[i]), wanted[i])) append(i, *row);
    }
    VisitCold(shard, wanted, append);
  }
  std::string out;
  out.reserve(found.size());
  const size_t stride = RecordBytes(*now.config, format);
  for (const size_t start : starts) {
    if (start != std::string::npos) out.append(found, start, stride);
  }
  return out;
}

void WriteRecords(const Table::View& now, const char* records, size_t bytes, RecordFormat format,
                  Write mode, Halvings behind) {
  const Config& config = *now.config;
  const size_t stride = RecordBytes(config, format);
  Require(bytes % stride == 0, bytes, " bytes are not a whole number of records of ", stride);
  for (size_t at = 0; at < bytes; at += stride) CheckRecord(config, records + at, format, mode);
  auto write = [&](Run run) {
    std::vector<float> weights(config.settings.width());
    const Halvings clock = now.rows->halvings();
    auto record = [&](const Probe& probe) { return records + probe.position * stride; };
    Walk(
        run, config.layout.full_bytes,
        [&](const Probe& probe) { PrefetchBytes(record(probe), stride); },
        [&](const Probe& probe, uint64_t hash, Row* row) {
          const Halvings stamp =
              format.with_stamps ? StampIn(config, record(probe), format) + behind : clock;
          WriteRecord(config, run.ShardOf(probe), hash, row, record(probe), format, mode, stamp,
                      weights.data());
        });
  };
  now.rows->ForRunsOf(records, bytes / stride, stride, write);
}

void AcceptRecords(const Table::View& now, const char* records, size_t bytes, RecordFormat format,
                   Write mode) {
  const size_t stride = RecordBytes(*now.config, format);
  auto stage_after = [&](const Probe& probe, const Row*) {
    return static_cast<Stage>(records[probe.position * stride + offsetof(StoredHeader, stage)]);
  };
  Residency residency(*now.rows, records, bytes / stride, stride, Residency::Use::kWrite);
  {
    const Reservation room(now, records, bytes / stride, stride, stage_after);
    WriteRecords(now, records, bytes, format, mode);
  }
  residency.End();
  if (mode != Write::kRestore) EnforceBudget(now);
}

uint64_t EraseKeys(Table& table, const uint64_t* keys, size_t count) {
  std::atomic<uint64_t> erased = 0;
  const std::shared_ptr<Rows> rows = table.view().rows;
  Residency residency(*rows, keys, count, sizeof *keys, Residency::Use::kErase);
  rows->ForRunsOf(keys, count, sizeof *keys, [&](Run run) {
    for (const Probe& probe : run) {
      erased += run.ShardOf(probe).Erase(probe.key);
      if (&probe + 1 == run.end() || (&probe)[1].shard != probe.shard) run.ShardOf(probe).Trim();
    }
  });
  residency.End();
  return erased;
}

}  // namespace tf_ps
