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
  const size_t index = keys > index_.spare() && !rebuild_ ? (size() + keys) * kIndexBytesPerRow : 0;
  return short_.BytesToAdd(short_rows) + full_.BytesToAdd(full_rows) + index -
         std::min(index, index_.bytes());
}

Row* Shard::Resize(uint64_t hash, uint64_t key, bool full) {
  uint32_t* entry = Entry(hash, key);
  PreservePlace(*entry);
  const uint32_t moved = Allocate(full);
  std::memcpy(full_.StartOf(*Get(moved)), full_.StartOf(*Get(*entry)), short_.row_bytes());
  if (rebuild_) rebuild_->Erase(hash, *entry), rebuild_->Insert(hash, moved);
  Free(std::exchange(*entry, moved));
  return Get(moved);
}

void Shard::Remove(uint64_t hash, uint32_t* entry) {
  Free(*entry);
  if (rebuild_) rebuild_->Erase(hash, *entry);
  index_.Erase(entry);
}

void Shard::Delete(uint64_t hash, uint32_t* entry) {
  PreservePlace(*entry);  // which can fail, and then nothing has been done
  NoteDeletion(Get(*entry)->key, Get(*entry)->marks);
  Remove(hash, entry);
}

bool Shard::Erase(uint64_t key) {
  uint32_t* entry = Entry(Mix(key), key);
  if (entry) Delete(Mix(key), entry);
  return entry != nullptr;
}

void Shard::Adopt(Row& row) {
  Row* place = Add(Mix(row.key), row.key, row.stage == Stage::kFull);
  std::memcpy(full_.StartOf(*place), full_.StartOf(row), BytesOf(row));
}

void Shard::Forget(uint64_t key) { Remove(Mix(key), Entry(Mix(key), key)); }

std::vector<Row*> Shard::LeastUsed(size_t bytes) {
  std::vector<Row*> rows;
  const double share = double(bytes) / hot_bytes();
  for (RowArena* arena : {&short_, &full_})
    arena->LeastUsed(std::ceil(share * arena->size()), rows);
  return rows;
}

void Shard::AddStamps(size_t bytes) {
  if (stamp_bytes()) return;
  FinishSweeps();
  PreserveAll();
  RowArena others[] = {short_.WithStamps(bytes), full_.WithStamps(bytes)};
  std::swap(short_, others[0]);
  std::swap(full_, others[1]);
  for (RowArena& old : others) old.FreeAllPages();
  RebuildIndex(CapacityToKeep());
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

std::vector<Row*> Shard::Settled(const std::vector<uint32_t>& refs) {
  std::vector<Row*> rows;
  rows.reserve(refs.size());
  for (size_t i = 0; i < refs.size(); ++i) {
    if (i + 16 < refs.size()) PrefetchLine(Get(refs[i + 16]));
    if (SettlePlace(refs[i])) rows.push_back(Get(refs[i]));
  }
  return rows;
}

std::vector<Row*> Shard::RowsBetween(uint32_t first, uint32_t last) {
  std::vector<uint32_t> refs;
  index_.Scan(first, last, [&](uint32_t ref) { refs.push_back(ref); });
  std::vector<Row*> rows = Settled(refs);
  auto is_outside = [&](const Row* row) {
    const uint32_t position = index_.PositionOf(Mix(row->key));
    return position < first || last < position;
  };
  rows.erase(std::remove_if(rows.begin(), rows.end(), is_outside), rows.end());
  return rows;
}

std::vector<Row*> Shard::RowsWithTag(uint8_t tag) {
  std::vector<uint32_t> refs;
  index_.ForEachWithTag(tag, [&](uint32_t ref) { refs.push_back(ref); });
  return Settled(refs);
}

}  // namespace tf_ps
