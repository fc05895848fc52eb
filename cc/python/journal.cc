// A server's journal, and what its snapshots and its recovery need of a table.

#include "cc/server/wal/journal.h"

#include <nanobind/stl/vector.h>

#include "cc/base/crc32c.h"
#include "cc/python/bindings.h"
#include "cc/table/retention.h"
#include "cc/table/shard_snapshot.h"

namespace tf_ps::python {
namespace {

using BytesList = std::vector<nb::bytes>;

// Looked up each time, so that no native object holds one of Python's.
void Report(const char* event, const std::string& message) {
  nb::gil_scoped_acquire gil;
  nb::module_::import_("tf_ps.server.logs").attr("report")(event, TextOf(message));
}

void BindLog(nb::module_& module) {
  nb::class_<FairMutex>(module, "FairLock")
      .def(nb::init<>())
      .def("__enter__", &FairMutex::lock, WithoutGil())
      .def("__exit__", [](FairMutex& self, const nb::args&) { self.unlock(); });

  using Self = Shared<Journal>;
  nb::class_<Self>(module, "Journal")
      .def("__init__",
           [](Self* self, Shared<HostedTables>& tables, const nb::bytes& directory, bool sync) {
             new (self) Self{std::make_shared<Journal>(
                 tables.pointer, std::string(ViewOf(directory)), sync, Report)};
           })
      .def_prop_ro("write_lock", [](Self& self) -> FairMutex& { return self->write_lock; })
      .def(
          "reserve", [](Self& self, size_t bytes) { self->Reserve(bytes); }, WithoutGil())
      .def("append",
           [](Self& self, const nb::bytes& entry, const BytesList& payloads) {
             Journal::Entry whole{std::string(ViewOf(entry)), ViewsOf(payloads)};
             nb::gil_scoped_release released;
             self->Append({std::move(whole)});
           })
      .def(
          "commit",
          [](Self& self) {
            if (!self->Commit()) throw NotPrimary();
          },
          WithoutGil())
      .def(
          "replicate", [](Self& self) { self->Replicate(); }, WithoutGil())
      .def("check_lease", [](Self& self) { self->CheckLease(); })
      .def(
          "reserve_room", [](Self& self, size_t bytes) { self->ReserveRoom(bytes); }, WithoutGil())
      .def("write",
           [](Self& self, const BytesList& list) {
             const Parts parts = ViewsOf(list);
             nb::gil_scoped_release released;
             self->Write({parts});
           })
      .def(
          "flush", [](Self& self) { self->Flush(); }, WithoutGil())
      .def("halt", [](Self& self, const std::string& cause) { self->Halt(cause); })
      .def("check_lsn",
           [](Self& self, uint64_t run, uint64_t position) { self->CheckLsn(run, position); })
      .def("restore",
           [](Self& self, const nb::bytes& state, const BytesList& pieces) {
             self->Restore(ViewOf(state), ViewsOf(pieces));
           })
      .def("note",
           [](Self& self, uint64_t position, const nb::bytes& entry, const BytesList& payloads) {
             self->Note(position, ViewOf(entry), ViewsOf(payloads));
           })
      .def("session_state",
           [](Self& self) {
             const auto [state, pieces] = self->WithSessionState([](const SessionState& state) {
               const Parts held = state.pieces();
               return std::pair{state.Save(), std::vector<std::string>(held.begin(), held.end())};
             });
             BytesList list;
             for (const std::string& piece : pieces) list.push_back(BytesOf(piece));
             return std::pair{BytesOf(state), list};
           })
      .def(
          "switch_to",
          [](Self& self, int descriptor, uint64_t position) {
            const LogFile::Closed old = self->SwitchTo(descriptor, position);
            return std::pair{old.descriptor, old.size};
          },
          WithoutGil())
      .def("stop", [](Self& self) { self->Stop(); })
      .def("check_not_stopping", [](Self& self) { self->CheckNotStopping(); })
      .def("add_work", [](Self& self, int64_t work) { self->work += work; })
      .def_prop_ro("work", [](Self& self) { return self->work.load(); })
      .def_prop_ro("position", [](Self& self) { return self->position(); })
      .def_prop_ro("flushes", [](Self& self) { return self->flushes(); })
      .def_prop_ro("seconds_in_write", [](Self& self) { return self->seconds_in_write(); })
      .def_prop_ro("lsn", [](Self& self) { return self->lsn(); });
}

struct Replayable {
  Table::View view() const { return table->view(true); }
  std::shared_ptr<Table> table;
};

}  // namespace

void BindJournal(nb::module_& module) {
  module.attr("SHARDS") = kShards;
  module.def("frame_head", [](uint64_t position, const BytesList& list, uint64_t safe) {
    const Parts parts = ViewsOf(list);
    return BytesOf(
        WithoutGilIfLarge(FrameBytes(parts), [&] { return FrameHead(parts, position, safe); }));
  });
  module.def("crc32c", [](const nb::bytes& given, uint32_t earlier) {
    const std::string_view bytes = ViewOf(given);
    return WithoutGilIfLarge(bytes.size(), [&] { return Crc32c(bytes, earlier); });
  });
  BindLog(module);

  module.def("remove_unused_files", [](const nb::bytes& directory) {
    const std::string path(ViewOf(directory));
    nb::gil_scoped_release released;
    ExtentFile::RemoveUnused(path, true);
  });
  nb::class_<Pins>(module, "Pins")
      .def(nb::init<>())
      .def("sync", &Pins::Sync, WithoutGil())
      .def("dead_bytes", &Pins::dead_bytes, WithoutGil())
      .def("end_claims", &Pins::EndClaims)
      .def("release", &Pins::Release, WithoutGil());
  nb::class_<Shared<ShardSnapshot>>(module, "ShardSnapshot")
      .def_prop_ro("names_segments",
                   [](Shared<ShardSnapshot>& self) { return self->names_segments(); })
      .def_prop_ro("evicted_by_last_shrink",
                   [](Shared<ShardSnapshot>& self) { return self->evicted_by_last_shrink(); })
      .def_prop_ro("done", [](Shared<ShardSnapshot>& self) { return self->done(); })
      .def(
          "close", [](Shared<ShardSnapshot>& self) { self.pointer.reset(); }, WithoutGil())
      .def("next_piece", [](Shared<ShardSnapshot>& self, size_t bytes) {
        nb::bytes piece;
        auto allocate = [&](size_t size) {
          nb::gil_scoped_acquire gil;
          return PyBytes_AsString((piece = UnwrittenBytes(size)).ptr());
        };
        WithoutGilIfLarge(bytes, [&] { self->NextPiece(bytes, allocate); });
        return piece;
      });
  nb::class_<Replayable>(module, "Replayable")
      .def("__init__",
           [](Replayable* self, Shared<Table>& table) { new (self) Replayable{table.pointer}; })
      .def_prop_ro("state", [](const Replayable& self) { return int(self.table->state()); })
      .def_prop_ro("salt", [](const Replayable& self) { return self.view().rows->salt; })
      .def("start",
           [](Replayable& self, uint64_t generation, uint64_t salt, double wide_halvings,
              double halvings) {
             self.table->Reset(generation, true, {wide_halvings, halvings}, salt);
           })
      .def(
          "snapshot_shard",
          [](Replayable& self, size_t shard, Pins* pins) {
            return Shared<ShardSnapshot>{std::make_shared<ShardSnapshot>(self.view(), shard, pins)};
          },
          nb::arg(), nb::arg().none(), nb::keep_alive<0, 3>(), WithoutGil())
      .def("restore_segments",
           [](Replayable& self, size_t shard, const nb::bytes& piece, Pins& pins) {
             const std::string_view bytes = ViewOf(piece);
             nb::gil_scoped_release released;
             ReadSegmentsSnapshot(self.view(), shard, bytes, pins);
           })
      .def("restore_shard",
           [](Replayable& self, size_t shard, const nb::bytes& piece, uint64_t position, bool more,
              uint64_t evicted_by_last_shrink) {
             const std::string_view bytes = ViewOf(piece);
             nb::gil_scoped_release released;
             ReadShardSnapshot(self.view(), shard, bytes, position, more, evicted_by_last_shrink);
           })
      .def("replay_at",
           [](Replayable& self, uint64_t position) { self.view().rows->replaying = position; })
      .def("await_snapshot",
           [](Replayable& self) {
             self.view().rows->ForEachShard(
                 [](Shard& shard) { shard.snapshot_position = Shard::kAwaited; });
           })
      .def("forget_evictions", [](Replayable& self) { TakeEvictions(self.view()); });
}

}  // namespace tf_ps::python
