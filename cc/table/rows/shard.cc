#include "cc/table/rows/shard.h"

#include <cmath>

namespace tf_ps {

Shard::Shard(PagePool& pool, const RowLayout& layout, size_t number, uint64_t salt)
    : deletions(&pool),
      index_(pool, salt),
      short_(pool, layout.short_bytes),
      full_(pool, layout.full_bytes),
      short_bytes_(layout.short_bytes),
      number_(number),
      has_counts_(layout.has_counts()) {}

size_t Shard::BytesToAdd(size_t keys, size_t short_rows, size_t full_rows) const {
  const size_t index = keys > index_.spare() ? (size() + keys) * kIndexBytesPerRow : 0;
  return short_.BytesToAdd(short_rows) + full_.BytesToAdd(full_rows) + index -
         std::min(index, index_.bytes());
}

Row* Shard::Resize(uint64_t hash, uint64_t key, bool full) {
  uint32_t* entry = Entry(hash, key);
  const uint32_t moved = Allocate(full);
  std::memcpy(full_.StartOf(*Get(moved)), full_.StartOf(*Get(*entry)), short_.row_bytes());
  Free(std::exchange(*entry, moved));
  return Get(moved);
}

bool Shard::Erase(uint64_t key) {
  uint32_t* entry = Entry(Mix(key), key);
  if (!entry) return false;
  NoteDeletion(key, Get(*entry)->marks);
  Free(*entry);
  index_.Erase(entry);
  return true;
}

void Shard::Adopt(Row& row) {
  Row* place = Add(Mix(row.key), row.key, row.stage == Stage::kFull);
  std::memcpy(full_.StartOf(*place), full_.StartOf(row), BytesOf(row));
}

void Shard::Forget(uint64_t key) {
  uint32_t* entry = Entry(Mix(key), key);
  Free(*entry);
  index_.Erase(entry);
}

std::vector<Row*> Shard::LeastUsed(size_t bytes) {
  std::vector<Row*> rows;
  const double share = double(bytes) / hot_bytes();
  for (RowArena* arena : {&short_, &full_})
    arena->LeastUsed(std::ceil(share * arena->size()), rows);
  return rows;
}

void Shard::Trim(double share) {
  if (short_.spare() + full_.spare() > share * size()) Sweep([](const Row&) { return true; });
}

void Shard::AddStamps(size_t bytes) {
  if (stamp_bytes()) return;
  PreserveAll();
  RowArena others[] = {short_.WithStamps(bytes), full_.WithStamps(bytes)};
  std::swap(short_, others[0]);
  std::swap(full_, others[1]);
  for (RowArena& old : others) old.Compact([](const Row&) { return false; });
  Reindex();
}

void Shard::Fill(std::string_view short_rows, std::string_view full_rows, std::string_view stamps) {
  for (auto [arena, rows] : {std::pair{&short_, short_rows}, {&full_, full_rows}}) {
    const size_t header_bytes = sizeof(Row) + has_counts_ * sizeof(Counts);
    const size_t rest = arena->row_bytes() - stamp_bytes() - header_bytes;
    for (size_t at = 0; at < rows.size(); at += sizeof(StoredHeader) + rest) {
      Row* row = arena->Get(arena->Allocate());
      SetHeader(*row, has_counts_, HeaderAt(&rows[at]));
      std::memcpy(row->At<char>(header_bytes), rows.data() + at + sizeof(StoredHeader), rest);
      stamps.remove_prefix(stamps.copy(arena->StartOf(*row), stamp_bytes()));
    }
  }
}

std::vector<Row*> Shard::RowsBetween(uint32_t first, uint32_t last) const {
  std::vector<Row*> rows;
  index_.Scan(first, last, [&](uint32_t ref) { rows.push_back(Get(ref)); });
  size_t kept = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + 16 < rows.size()) PrefetchLine(rows[i + 16]);
    const uint32_t position = index_.PositionOf(Mix(rows[i]->key));
    if (first <= position && position <= last) rows[kept++] = rows[i];
  }
  rows.resize(kept);
  return rows;
}

// Takes the largest size of this shard's series that `capacity` rows would fill.
//
// Sizes double, and each shard's series starts a 64th of an octave above the last one's. Shards
// fill at the same pace, so with one series they would all grow in the same step; this way they
// take turns, and the table's bytes per key stay level.
void Shard::RebuildIndex(size_t capacity) {
  if (capacity == 0) return index_.Reset(0);
  double buckets = std::exp2(static_cast<double>(number_) / kShards);
  auto room = [&] { return static_cast<size_t>(buckets) * KeyIndex::kEntriesPerBucket; };
  auto next_room = [&] { return static_cast<size_t>(2 * buckets) * KeyIndex::kEntriesPerBucket; };
  while (next_room() <= capacity || room() < size() + (capacity > size())) buckets *= 2;
  index_.Reset(static_cast<size_t>(buckets));

  constexpr size_t kPrefetchDistance = 16;
  std::pair<uint64_t, uint32_t> waiting[kPrefetchDistance];
  size_t count = 0;
  auto insert = [&](size_t i) {
    index_.Insert(waiting[i % kPrefetchDistance].first, waiting[i % kPrefetchDistance].second);
  };
  for (const uint32_t bit : {0u, kFullBit}) {
    (bit ? full_ : short_).ForEach([&](const Row& row, uint32_t ref) {
      if (count >= kPrefetchDistance) insert(count);
      waiting[count++ % kPrefetchDistance] = {Mix(row.key), ref | bit};
      PrefetchLine(index_.BucketOf(Mix(row.key)));
    });
  }
  for (size_t i = count - std::min(count, kPrefetchDistance); i < count; ++i) insert(i);
}

}  // namespace tf_ps
