// What a server's journal needs: shard snapshots, replay, and room on the disk.

#include <fcntl.h>

#include "cc/python/bindings.h"
#include "cc/table/retention.h"
#include "cc/table/shard_snapshot.h"

namespace tf_ps::python {
namespace {

struct Replayable {
  Table::View view() const { return table->view(true); }
  std::shared_ptr<Table> table;
};

// Only the journal's holder changes the table, so the size stays between the two passes.
nb::bytes SnapshotShard(const Replayable& self, size_t shard) {
  const std::string piece = ShardSnapshot(self.view(), shard).NextPiece(~size_t{0});
  return nb::bytes(piece.data(), piece.size());
}

nb::list Evictions(const Replayable& self) {
  nb::list rounds;
  for (const Eviction& eviction : TakeEvictions(self.view())) {
    rounds.append(nb::make_tuple(eviction.round, eviction.cutoff));
  }
  return rounds;
}

// Returns errno, or 0. Unlike os.posix_fallocate it leaves the file's length, which marks its end.
int ReserveDisk(int descriptor, off_t offset, off_t size) {
  while (fallocate(descriptor, FALLOC_FL_KEEP_SIZE, offset, size) != 0) {
    if (errno != EINTR) return errno;
  }
  return 0;
}

}  // namespace

void BindJournal(nb::module_& module) {
  module.attr("SHARDS") = kShards;
  module.def("reserve_disk", ReserveDisk, WithoutGil());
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
      .def("snapshot_shard", SnapshotShard)
      .def("restore_shard",
           [](Replayable& self, size_t shard, const nb::bytes& snapshot, uint64_t position) {
             const std::string_view bytes = ViewOf(snapshot);
             nb::gil_scoped_release released;
             ReadShardSnapshot(self.view(), shard, bytes, position, false);
           })
      .def("replay_at",
           [](Replayable& self, uint64_t position) { self.view().rows->replaying = position; })
      .def("take_evictions", Evictions)
      .def(
          "evict",
          [](Replayable& self, uint64_t round, uint64_t cutoff) {
            Evict(self.view(), {round, cutoff, {}});
          },
          WithoutGil());
}

}  // namespace tf_ps::python
