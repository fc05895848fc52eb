// A server's native half: its dispatcher, for gRPC's requests, and its data connections.

#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>

#include "cc/python/bindings.h"
#include "cc/server/data_service.h"
#include "cc/server/wal/redo.h"

namespace tf_ps::python {
namespace {

// Answers wait here for Python's event loop, so that no native thread needs the GIL.
struct Answers {
  struct Answer {
    uint64_t number;
    Status status;
    Buffer<char> response;
  };

  void Put(Answer answer) {
    std::lock_guard lock(mutex);
    waiting.push_back(std::move(answer));
    if (waiting.size() == 1) eventfd_write(readable, 1);
  }

  std::vector<Answer> TakeAll() {
    std::lock_guard lock(mutex);
    eventfd_t count;
    eventfd_read(readable, &count);
    return std::exchange(waiting, {});
  }

  const Descriptor readable{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::mutex mutex;
  std::vector<Answer> waiting;
};

struct Server {
  std::shared_ptr<Dispatcher> dispatcher;
  const std::shared_ptr<Answers> answers = std::make_shared<Answers>();
};

struct Submitted {
  Request::Abandoned abandoned = std::make_shared<std::atomic<bool>>(false);
};

Submitted Submit(Server& self, uint64_t number, const std::string& method, int right,
                 const nb::bytes& message) {
  const auto kind = method == "Pull"   ? FrameHeader::kPull
                    : method == "Push" ? FrameHeader::kPush
                                       : FrameHeader::kBundle;
  auto reply = [answers = self.answers, number](const Status& status, Buffer<char> response) {
    answers->Put({number, status, std::move(response)});
  };
  const Submitted submitted;
  const std::string_view bytes = ViewOf(message);
  auto request = WithoutGilIfLarge(bytes.size(), [&] {
    return std::make_shared<Request>(
        Request{kind, Right(right), CopyOf(bytes), reply, submitted.abandoned});
  });
  Dispatcher* dispatcher = self.dispatcher.get();
  dispatcher->loop()->Post([dispatcher, request] { dispatcher->Serve(request); });
  return submitted;
}

nb::list TakeAnswers(Server& self) {
  nb::list taken;
  for (const auto& [number, status, response] : self.answers->TakeAll()) {
    taken.append(nb::make_tuple(number, status.code, TextOf(status.message), int(status.reason),
                                BytesOf(tf_ps::ViewOf(response))));
  }
  return taken;
}

void BindHostedTables(nb::module_& module) {
  using Self = Shared<HostedTables>;
  nb::class_<Self>(module, "HostedTables")
      .def("__init__", [](Self* self) { new (self) Self{std::make_shared<HostedTables>()}; })
      .def("set_place",
           [](Self& self, uint32_t index, uint32_t servers) { self->SetPlace(index, servers); })
      .def("add",
           [](Self& self, uint64_t id, Shared<Table>& table) { self->Add(id, table.pointer); })
      .def("drop", [](Self& self, uint64_t id) { self->Drop(id); })
      .def(
          "drop_serving_rows", [](Self& self, uint64_t id) { self->DropServingRows(id); },
          WithoutGil())
      .def("check", [](Self& self, uint64_t id, const std::string& name,
                       uint32_t server) { self->Find({id, name.substr(0, 512), server}); })
      .def("redo",
           [](Self& self, uint64_t position, const nb::bytes& entry, const nb::bytes& payload) {
             const std::string_view fields = ViewOf(entry), request = ViewOf(payload);
             nb::gil_scoped_release released;
             Redo(*self, position, fields, request);
           });
}

void BindStats(nb::module_& module) {
  using Self = Shared<RequestStats>;
  using OfMethod = RequestStats::OfMethod;
  const auto& bounds = RequestStats::kBoundsInSeconds;
  module.attr("LATENCY_BOUNDS") = std::vector<double>(bounds.begin(), bounds.end());
  nb::class_<OfMethod>(module, "RequestsOfMethod")
      .def_ro("alone", &OfMethod::alone)
      .def_ro("bundled", &OfMethod::bundled)
      .def_ro("seconds", &OfMethod::seconds)
      .def_prop_ro("buckets", [](const OfMethod& self) {
        return std::vector<uint64_t>(self.buckets.begin(), self.buckets.end());
      });
  nb::class_<Self>(module, "RequestStats")
      .def("__init__", [](Self* self) { new (self) Self{std::make_shared<RequestStats>()}; })
      .def("count", [](Self& self, const std::string& method, int code,
                       double seconds) { self->Count(method, code, seconds); })
      .def("read", [](Self& self) { return self->Read(); });
}

void BindDataService(nb::module_& module) {
  nb::class_<DataService>(module, "DataService")
      .def("__init__",
           [](DataService* self, int socket, const Listener::Settings& settings, size_t most) {
             new (self) DataService(Descriptor(socket), settings, most);
           })
      .def(
          "serve",
          [](DataService& self, size_t partition, Server* server) {
            self.Serve(partition, server ? server->dispatcher : nullptr);
          },
          nb::arg(), nb::arg().none())
      .def(
          "accept_server",
          [](DataService& self) -> std::optional<Dialled> {
            if (auto stream = self.AcceptServer()) return Dialled{std::move(stream)};
            return std::nullopt;
          },
          WithoutGil())
      .def_prop_ro("connections", &DataService::connections)
      .def("close", &DataService::Close, WithoutGil());
}

}  // namespace

void BindServer(nb::module_& module) {
  BindHostedTables(module);
  BindStats(module);
  nb::class_<Submitted>(module, "Submitted").def("abandon", [](Submitted& self) {
    *self.abandoned = true;
  });
  nb::class_<Server>(module, "Server")
      .def(
          "__init__",
          [](Server* self, Shared<HostedTables>& tables, std::optional<Shared<Journal>> journal,
             Shared<RequestStats>& stats, size_t requests, double hold_seconds) {
            new (self) Server{std::make_shared<Dispatcher>(
                tables.pointer, journal ? journal->pointer : nullptr, stats.pointer,
                Dispatcher::Limits{requests, hold_seconds})};
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("submit", Submit)
      .def("take_answers", TakeAnswers)
      .def_prop_ro("descriptor", [](Server& self) { return int{self.answers->readable}; })
      .def("enter", [](Server& self) { self.dispatcher->Enter(); })
      .def("leave", [](Server& self) { self.dispatcher->Leave(); })
      .def_prop_ro("sessions", [](Server& self) { return self.dispatcher->sessions(); })
      .def("stop", [](Server& self) { self.dispatcher->Stop(); }, WithoutGil());
  BindDataService(module);
}

}  // namespace tf_ps::python
