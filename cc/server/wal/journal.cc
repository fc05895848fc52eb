#include "cc/server/wal/journal.h"

#include <sysexits.h>
#include <unistd.h>

#include <cinttypes>
#include <random>
#include <system_error>

#include "cc/net/protobuf.h"
#include "cc/server/wal/journal_entry.h"

namespace tf_ps {
namespace {

constexpr size_t kLeastWork = 8 << 10;  // replaying any entry takes as long as reading this much

uint64_t NewRun() {
  std::random_device device;
  return (uint64_t{device()} << 31 ^ device()) + 1;
}

}  // namespace

Journal::Journal(std::shared_ptr<const HostedTables> tables, std::string directory,
                 bool synchronous, Report report)
    : tables_(std::move(tables)),
      directory_(std::move(directory)),
      synchronous_(synchronous),
      report_(std::move(report)),
      run_(NewRun()),
      file_(synchronous) {}

void Journal::CheckNotStopping() const {
  if (stopping_) Fail(Code::kUnavailable, "This server is stopping");
}

void Journal::Replicate() { BeginTerm({})->End(0); }

std::shared_ptr<Backups> Journal::BeginTerm(const std::vector<std::string>& in_sync) {
  const auto next = std::make_shared<Backups>(tail_, position(), in_sync);
  std::atomic_store(&backups_, next);
  return next;
}

void Journal::CheckLease() const {
  if (const auto term = backups(); term && !term->HasLease()) throw NotPrimary();
}

void Journal::Reserve(size_t bytes) {
  if (const auto term = backups(); term && term->has_ended()) throw NotPrimary();
  ReserveRoom(bytes);
}

void Journal::ReserveRoom(size_t bytes) {
  CheckNotStopping();
  try {
    file_.Reserve(bytes);
    is_full_ = false;
  } catch (const std::system_error& error) {
    const std::string message =
        "The disk of " + directory_ + " is full or failing (" + error.what() +
        "), so this server refuses changes. It still serves reads, and goes on once there is room.";
    if (!std::exchange(is_full_, true)) report_("disk_full", message);
    Fail(Code::kFailedPrecondition, message);
  }
}

// Fields that are appended to a message become part of it.
void Journal::AddOutcome(std::string& entry, bool names_run) const {
  const std::shared_ptr<Table> table = tables_->Get(EntryFields(entry).table_id);
  const std::vector<Eviction> evictions =
      table ? TakeEvictions(table->view(true)) : std::vector<Eviction>();
  entry += protobuf::Encode([&](protobuf::Writer& writer) {
    for (const Eviction& each : evictions) writer.String(fields::entry::kEvictions, Encode(each));
    if (names_run) writer.Fixed64(fields::entry::kRun, run_);
  });
}

void Journal::Append(std::vector<Entry> entries) {
  try {
    bool is_first_of_run = WithSessionState([&](auto& state) { return state.run() != run_; });
    std::vector<Parts> frames;
    for (Entry& entry : entries) {
      AddOutcome(entry.fields, std::exchange(is_first_of_run, false));
      Parts& parts = frames.emplace_back(entry.payloads);
      parts.insert(parts.begin(), entry.fields);
    }
    if (const auto term = backups()) {
      const EntryFields first(entries[0].fields);
      term->Ship(first.is_push || first.is_piece ? Shipment::kPushes : Shipment::kCall, frames);
    }
    Write(frames);
  } catch (const std::exception& error) {
    Halt(error.what());
  }
}

void Journal::Write(const std::vector<Parts>& frames) {
  try {
    uint64_t position = file_.position();
    file_.Append(frames);
    for (const Parts& parts : frames) Note(++position, parts[0], {parts.begin() + 1, parts.end()});
  } catch (const std::exception& error) {
    Halt(error.what());
  }
}

void Journal::Note(uint64_t position, std::string_view entry, const Parts& payloads) {
  const EntryFields fields(entry);
  size_t swept = fields.shards.end - fields.shards.first;
  for (const Eviction& each : fields.evictions) swept += each.shards.end - each.shards.first;
  work += std::max(FrameBytes(payloads), kLeastWork);
  if (const auto table = swept ? tables_->Get(fields.table_id) : nullptr) {
    work += table->view(true).rows->pool.held() / 8 * swept / kShards;
  }
  std::lock_guard lock(mutex_);
  session_state_.Note(entry, payloads.at(0), position);
  written_ = {position, session_state_.run()};
}

void Journal::Restore(std::string_view state, const Parts& pieces) {
  std::lock_guard lock(mutex_);
  session_state_.Restore(state, pieces);
}

LogFile::Closed Journal::SwitchTo(int descriptor, uint64_t position) {
  const LogFile::Closed old = file_.SwitchTo(descriptor, position);
  std::lock_guard lock(mutex_);
  written_ = {position, session_state_.run()};
  return old;
}

void Journal::Flush() {
  try {
    file_.Sync(file_.position());
  } catch (const std::system_error& error) {
    Halt(error.what());  // the kernel may have dropped the pages, so trying again would lie
  }
}

bool Journal::Commit() {
  std::unique_lock lock(mutex_);
  const Lsn written = written_;
  const bool is_new = written.position > safe_.position;
  lock.unlock();
  if (is_new && synchronous_) Flush();
  if (const auto term = backups(); term && !term->Await(written.position)) return false;
  lock.lock();
  if (written.position > safe_.position) safe_ = written;
  return true;
}

void Journal::Halt(std::string_view cause) const {
  report_("halted",
          "Stopping, because a change could not be both made and journaled: " + std::string(cause) +
              ". Nothing that was acknowledged is lost; start the server again.");
  _exit(EX_IOERR);
}

std::string Journal::lsn() const {
  char text[40];
  std::lock_guard lock(mutex_);
  std::snprintf(text, sizeof text, "%" PRIx64 ".%" PRIu64, safe_.run, safe_.position);
  return text;
}

void Journal::CheckLsn(uint64_t run, uint64_t position) const {
  if (WithSessionState([&](auto& state) { return state.Has(run, position); })) return;
  Fail(Code::kFailedPrecondition,
       "This server was restarted without changes that it had acknowledged: its data directory was "
       "emptied, replaced by an older copy, or cut short by a power loss. Connect again, and load "
       "a checkpoint.");
}

}  // namespace tf_ps
