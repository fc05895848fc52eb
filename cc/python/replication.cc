// The two ends of the stream from a primary to a backup.

#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "cc/python/bindings.h"
#include "cc/server/follower.h"

namespace tf_ps::python {
namespace {

void BindBackups(nb::module_& module) {
  nb::class_<Backups::State>(module, "BackupState")
      .def_ro("acknowledged", &Backups::State::acknowledged)
      .def_ro("silence", &Backups::State::silence)
      .def_ro("is_awaited", &Backups::State::is_awaited)
      .def_ro("is_broken", &Backups::State::is_broken);

  using Self = Shared<Backups>;
  using Name = const std::string&;
  nb::class_<Self>(module, "Backups")
      .def("__init__",
           [](Self* self, Shared<Journal>& journal, const std::vector<std::string>& in_sync) {
             new (self) Self{journal->BeginTerm(in_sync)};
           })
      .def("resume",
           [](Self& self, Name name, Dialled& dialled, const nb::bytes& hello, uint64_t position) {
             self->Resume(name, dialled.Take(), ViewOf(hello), position);
           })
      .def("begin_copy",
           [](Self& self, Name name, Dialled& dialled, const nb::bytes& hello) {
             self->BeginCopy(name, dialled.Take(), ViewOf(hello));
           })
      .def("send_snapshot",
           [](Self& self, Name name, uint64_t position, const std::vector<nb::bytes>& list) {
             const Parts parts = ViewsOf(list);
             nb::gil_scoped_release released;
             self->SendSnapshot(name, position, parts);
           })
      .def(
          "end_copy", [](Self& self, Name name) { self->EndCopy(name); }, WithoutGil())
      .def("begin_awaiting", [](Self& self, Name name) { return self->BeginAwaiting(name); })
      .def("remove", [](Self& self, Name name) { self->Remove(name); })
      .def(
          "states", [](Self& self) { return self->states(); }, WithoutGil())
      .def("end", [](Self& self, double seconds) { self->End(seconds); }, WithoutGil());
}

nb::object Next(Shared<Follower>& self, Shared<Journal>& journal, bool is_whole) {
  const auto next = [&] {
    nb::gil_scoped_release released;
    return self->Next(*journal, is_whole);
  }();
  if (!next) return nb::none();
  const auto& [kind, shipment] = *next;
  Require(shipment.frames.size() == 1, "a call or a snapshot's frame travels alone");
  nb::list parts;
  for (const std::string_view part : shipment.frames[0]) parts.append(BytesOf(part));
  return nb::make_tuple(kind == Shipment::kSnapshot, shipment.position, parts);
}

}  // namespace

void BindReplication(nb::module_& module) {
  module.attr("LEASE_SECONDS") = 1e-9 * kLeaseNanoseconds;
  BindBackups(module);
  using Self = Shared<Follower>;
  nb::class_<Self>(module, "Follower")
      .def("__init__",
           [](Self* self, Dialled& dialled) {
             new (self) Self{std::make_shared<Follower>(dialled.Take())};
           })
      .def("read_hello",
           [](Self& self, double seconds) {
             return BytesOf([&] {
               nb::gil_scoped_release released;
               return self->ReadHello(seconds);
             }());
           })
      .def("next", Next)
      .def("close", [](Self& self) { self->Close(); })
      .def_prop_ro("lease_left", [](Self& self) { return self->lease_left(); });
}

}  // namespace tf_ps::python
