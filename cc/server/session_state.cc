#include "cc/server/session_state.h"

#include <algorithm>

#include "cc/server/sessions.h"
#include "cc/server/wal/journal_entry.h"

namespace tf_ps {
namespace {

constexpr size_t kRememberedRuns = 4096, kRememberedSteps = 64;

// Leaves the `most` newest, once there are an eighth more.
template <class Map>
void KeepNewest(Map& items, size_t most) {
  if (items.size() <= most + most / 8) return;
  std::vector<uint64_t> dates;
  for (const auto& item : items) dates.push_back(item.second.date);
  std::nth_element(dates.begin(), dates.end() - most, dates.end());
  for (auto at = items.begin(); at != items.end();) {
    at = at->second.date < *(dates.end() - most) ? items.erase(at) : std::next(at);
  }
}

}  // namespace

void SessionState::Note(std::string_view entry, std::string_view payload, uint64_t position) {
  uint64_t table_id = 0, group = 0;
  for (protobuf::Reader reader(entry); reader.Next();) {
    if (reader.field() == fields::entry::kMethod && reader.Bytes() == "Piece") NotePiece(payload);
    if (reader.field() == fields::entry::kTableId) table_id = reader.Fixed64();
    if (reader.field() == fields::entry::kSessions) NoteSession(reader.Bytes());
    if (reader.field() == fields::entry::kRun) runs_.emplace_back(reader.Fixed64(), 0);
    if (reader.field() == fields::entry::kGroup) group = reader.Fixed64();
  }
  if (group) steps_.erase({table_id, group});
  if (runs_.size() > kRememberedRuns) runs_.erase(runs_.begin());
  if (!runs_.empty()) runs_.back().second = position;
}

void SessionState::NoteSession(std::string_view record) {
  uint64_t id = 0;
  for (protobuf::Reader reader(record); reader.Next();) {
    if (reader.field() == fields::session::kId) id = reader.Fixed64();
  }
  sessions_[id] = {std::string(record), ++clock_};
  KeepNewest(sessions_, Sessions::kMost);
}

void SessionState::NotePiece(std::string_view message) {
  const ReceivedPush push(message);
  auto& step = steps_[{push.envelope.table_id, push.replica.group}];
  std::vector<std::string>& held = step.value[push.replica.rank];
  held.resize(std::min<size_t>(held.size(), push.replica.piece));
  held.emplace_back(message);
  step.date = ++clock_;
  KeepNewest(steps_, kRememberedSteps);
}

std::vector<std::string_view> SessionState::sessions() const {
  std::map<uint64_t, std::string_view> by_date;
  for (const auto& [id, record] : sessions_) by_date[record.date] = record.value;
  std::vector<std::string_view> records;
  for (const auto& [date, record] : by_date) records.push_back(record);
  return records;
}

std::vector<std::string_view> SessionState::pieces() const {
  std::vector<std::string_view> all;
  for (const auto& [key, step] : steps_) {
    for (const auto& [rank, held] : step.value) all.insert(all.end(), held.begin(), held.end());
  }
  return all;
}

std::string SessionState::Save() const {
  const std::vector<std::string_view> records = sessions();
  return protobuf::Encode([&](protobuf::Writer& writer) {
    for (const std::string_view record : records) writer.String(fields::state::kSessions, record);
    for (const auto& run : runs_) {
      writer.String(fields::state::kRuns, protobuf::Encode([&](protobuf::Writer& inner) {
                      inner.Fixed64(fields::run::kId, run.first);
                      inner.Varint(fields::run::kPosition, run.second);
                    }));
    }
  });
}

void SessionState::Restore(std::string_view state, const std::vector<std::string_view>& pieces) {
  for (protobuf::Reader reader(state); reader.Next();) {
    if (reader.field() == fields::state::kSessions) NoteSession(reader.Bytes());
    if (reader.field() != fields::state::kRuns) continue;
    auto& [id, position] = runs_.emplace_back();
    for (protobuf::Reader inner(reader.Bytes()); inner.Next();) {
      if (inner.field() == fields::run::kId) id = inner.Fixed64();
      if (inner.field() == fields::run::kPosition) position = inner.Varint();
    }
  }
  for (const std::string_view piece : pieces) NotePiece(piece);
}

bool SessionState::Has(uint64_t run, uint64_t position) const {
  const auto found = std::find_if(runs_.rbegin(), runs_.rend(),
                                  [&](const auto& each) { return each.first == run; });
  if (found != runs_.rend()) return position <= found->second;
  return position == 0 || runs_.size() >= kRememberedRuns;
}

}  // namespace tf_ps
