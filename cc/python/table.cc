// What a server needs: the table and its maintenance.

#include "cc/python/bindings.h"
#include "cc/table/publishing.h"
#include "cc/table/records.h"
#include "cc/table/retention.h"
#include "cc/table/swap_rows.h"
#include "cc/table/tiering/spilling.h"

namespace tf_ps::python {
namespace {

using Self = Shared<Table>;

// The bytes of the container that `produce()` returns, which runs without the GIL.
template <class Produce>
nb::bytes Pack(Produce produce) {
  const auto values = [&] {
    nb::gil_scoped_release released;
    return produce();
  }();
  return nb::bytes(values.data(), values.size() * sizeof values[0]);
}

nb::dict Describe(Self& table, bool with_totals) {
  const Stats stats = [&] {
    nb::gil_scoped_release released;
    return Measure(*table, with_totals);
  }();
  nb::dict out;
  out["rows"] = stats.rows;
  out["full_rows"] = stats.full_rows;
  out["row_bytes"] = stats.row_bytes;
  out["allocated_bytes"] = stats.allocated_bytes;
  out["evicted_for_memory"] = stats.evicted_for_memory;
  out["rows_on_disk"] = stats.rows_on_disk;
  out["disk_bytes"] = stats.disk_bytes;
  out["memory_hits"] = stats.hits;
  out["disk_hits"] = stats.misses;
  out["epoch"] = stats.generation;
  out["step"] = stats.step;
  if (stats.halvings) {
    nb::dict halvings;
    halvings["wide"] = stats.halvings.wide;
    halvings["vector"] = stats.halvings.vector;
    out["halvings"] = halvings;
  }
  out["show"] = stats.show;
  out["click"] = stats.click;
  nb::dict by_slot;
  for (const auto& [slot, rows] : stats.rows_by_slot) by_slot[nb::int_(slot)] = rows;
  out["rows_by_slot"] = by_slot;
  return out;
}

nb::tuple ScanRecords(Self& table, uint64_t generation, uint64_t cursor, uint64_t end, size_t bytes,
                      bool with_state, bool with_stamps, const Selection& selection) {
  const RecordFormat format{with_state, with_stamps};
  std::vector<uint64_t> withdrawn;
  const nb::bytes records = Pack([&] {
    const Table::View now = table->ViewOf(generation, false);
    std::string out;
    out.reserve(bytes * 5 / 4);
    const size_t limit = bytes / RecordBytes(*now.config, format) + 1;
    cursor = Scan(*now.rows, cursor, end, limit, [&](Row& row) {
      if (Selects(selection, now.config->settings, row, withdrawn)) {
        AppendRecord(now, row, format, out);
      }
    });
    return out;
  });
  return nb::make_tuple(records, cursor, Pack([&] { return withdrawn; }));
}

}  // namespace

void BindTable(nb::module_& module) {
  module.attr("END_OF_SCAN") = kEndOfScan;
  module.def("swap_rows_in_piece", [](size_t rows) { return Shard::rows_in_piece.exchange(rows); });
  nb::class_<Selection>(module, "Selection")
      .def("__init__", [](Selection* self, int kind, double score, uint32_t days, double delta,
                          double show) {
        Require(kind >= 0 && kind <= int(Selection::Kind::kDelta), "unknown kind of selection");
        new (self) Selection{Selection::Kind(kind), float(score), days, float(delta), show};
      });

  nb::class_<Self>(module, "Table")
      .def("__init__",
           [](Self* self, const std::string& name, const nb::dict& settings, uint64_t salt) {
             new (self) Self{std::make_shared<Table>(name, ToSettings(settings), salt)};
           })
      .def("set_policy",
           [](Self& self, const nb::dict& fields) {
             const Settings settings = ToSettings(fields);
             nb::gil_scoped_release released;
             const bool tighter =
                 settings.retention.max_bytes < self->settings().retention.max_bytes;
             self->SetPolicy(settings);
             if (tighter) EnforceBudget(self->view(true));
           })
      .def(
          "set_tiering",
          [](Self& self, std::optional<uint64_t> bytes, const nb::bytes& directory, bool durable) {
            const Tiering tiering{bytes.value_or(Tiering::kOff), std::string(ViewOf(directory)),
                                  durable};
            nb::gil_scoped_release released;
            self->SetTiering(tiering);
          },
          nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "erase_dead_rows", [](Self& self) { EraseDeadRows(*self->view(true).rows); },
          WithoutGil())
      .def(
          "erase_freed_segments",
          [](Self& self) {
            for (const auto& file : self->view(true).rows->tier.files()) file->Tidy(true);
          },
          WithoutGil())
      .def(
          "freeze_files", [](Self& self) { self->view(true).rows->tier.Freeze(); }, WithoutGil())
      .def_prop_ro("generation",
                   [](Self& self) -> uint64_t { return self->view(true).rows->generation; })
      .def_prop_ro("is_tiered", [](Self& self) { return self->view(true).rows->tier.is_on(); })
      .def_prop_ro("disk_reads",
                   [](Self& self) { return self->view(true).rows->tier.reads.load(); })
      .def_prop_ro("disk_written_bytes",
                   [](Self& self) { return self->view(true).rows->tier.written_bytes.load(); })
      .def("prepare_shrink",
           [](Self& self, size_t first, size_t end, bool ages_first) {
             return TextOf([&] {
               nb::gil_scoped_release released;
               return PrepareShrink(*self, {first, end}, ages_first);
             }());
           })
      .def("describe", Describe)
      .def_prop_ro("allocated_bytes", [](Self& self) { return self->view(true).rows->pool.held(); })
      .def_prop_ro("is_loading", [](Self& self) { return self->state() == Table::State::kLoading; })
      .def("check_not_loading",
           [](Self& self) { self->view(self->state() != Table::State::kLoading); })
      .def("check_generation",
           [](Self& self, uint64_t generation) { self->ViewOf(generation, true); })
      .def(
          "reset",
          [](Self& self, uint64_t generation, bool loading, double wide_halvings, double halvings) {
            self->Reset(generation, loading, {wide_halvings, halvings});
          },
          WithoutGil())
      .def(
          "end_load",
          [](Self& self, bool complete, uint64_t step) { self->EndLoad(complete, step); },
          WithoutGil())
      .def(
          "begin_shrink",
          [](Self& self, size_t first, size_t end, bool ages, bool evicts) {
            BeginShrink(*self, {first, end}, ages, evicts);
          },
          WithoutGil())
      .def(
          "finish_shrink",
          [](Self& self, size_t first, size_t end) { return FinishShrink(*self, {first, end}); },
          WithoutGil())
      .def(
          "finish_upkeep",
          [](Self& self, size_t first, size_t end) {
            self->view(true).rows->FinishUpkeep({first, end});
          },
          nb::arg() = 0, nb::arg() = kShards, WithoutGil())
      .def("scan", ScanRecords)
      .def("read",
           [](Self& self, Keys keys, bool with_state, bool with_stamps) {
             return Pack([&] {
               return ReadRecords(*self, keys.data(), keys.size(), {with_state, with_stamps});
             });
           })
      .def("write",
           [](Self& self, uint64_t generation, const nb::bytes& records, bool with_state,
              bool with_stamps, int mode) {
             Require(mode >= 0 && mode <= int(Write::kAssign), "unknown mode of writing");
             const std::string_view bytes = ViewOf(records);
             nb::gil_scoped_release released;
             const Table::View now = self->ViewOf(generation, Write(mode) == Write::kRestore);
             AcceptRecords(now, bytes.data(), bytes.size(), {with_state, with_stamps}, Write(mode));
           })
      .def(
          "erase", [](Self& self, Keys keys) { return EraseKeys(*self, keys.data(), keys.size()); },
          WithoutGil())
      .def(
          "swap_in",
          [](Self& self, Self& source, uint64_t generation, bool replace) {
            (replace ? SwapRows : MergeRows)(*self, *source, generation);
          },
          WithoutGil())
      .def("begin_export",
           [](Self& self, size_t first, size_t end) {
             return Pack([&] { return BeginExport(*self, {first, end}); });
           })
      .def(
          "commit_export",
          [](Self& self, size_t first, size_t end) { return CommitExport(*self, {first, end}); },
          WithoutGil())
      .def("pending_deletions",
           [](Self& self) { return Pack([&] { return PendingDeletions(*self); }); })
      .def(
          "add_pending_deletions",
          [](Self& self, Keys keys) { AddPendingDeletions(*self, keys.data(), keys.size()); },
          WithoutGil());
}

}  // namespace tf_ps::python
