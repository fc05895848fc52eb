// What a client needs: transports, the channel that grpcio drains, and the table's handle.

#include "cc/base/meters.h"
#include "cc/client/embedded_transport.h"
#include "cc/client/registry.h"
#include "cc/net/bundle.h"
#include "cc/net/bundle_rpc.h"
#include "cc/net/remote_transport.h"
#include "cc/python/bindings.h"

namespace tf_ps::python {
namespace {

PyObject* attach_in_python = nullptr;

void AttachThroughPython(uint64_t handle, const std::string& description) {
  nb::gil_scoped_acquire gil;
  try {
    nb::handle{attach_in_python}(handle, description);
  } catch (const nb::python_error& error) {
    throw Error(Code::kFailedPrecondition, nb::str(error.value()).c_str());
  }
}

void Lookup(Shared<TableClient>& self, Keys keys, bool training, Array<float> out) {
  Require(out.size() == keys.size() * self->settings().width(), "`out` has the wrong size");
  self->Lookup(keys.data(), keys.size(), {training, false}, out.data());
}

void Push(Shared<TableClient>& self, Keys keys, Array<const float> gradients,
          Array<const float> counts, Array<const int32_t> slots, std::pair<double, uint64_t> rate,
          std::pair<double, uint64_t> wide_rate) {
  const size_t count = keys.size(), width = self->settings().width();
  Require(gradients.size() == count * width && counts.size() == 2 * count &&
              (slots.size() == 0 || slots.size() == count),
          "the arrays of a push differ in length");
  PushOptions options;
  options.scheduled = {float(rate.first), rate.second};
  options.wide_scheduled = {float(wide_rate.first), wide_rate.second};
  self->Push({{count, keys.data(), gradients.data(), width, counts.data(),
               slots.size() ? slots.data() : nullptr}},
             options);
}

// The arrays outlive the pull that fills them.
struct StartedPull {
  Keys keys;
  Array<float> out;
  std::shared_ptr<TableClient> client;
  std::shared_ptr<PendingPull> pull;
};

StartedPull StartPull(Shared<TableClient>& self, Keys keys, bool training, Array<float> out) {
  Require(out.size() == keys.size() * self->settings().width(), "`out` has the wrong size");
  auto pull = [&] {
    nb::gil_scoped_release released;
    return self->transport().StartPull(keys.data(), keys.size(), {training, false}, out.data());
  }();
  return {keys, out, self.pointer, std::move(pull)};
}

nb::object InOneBundle(const nb::callable& make_requests) {
  Bundle bundle;
  nb::object result = make_requests();
  {
    nb::gil_scoped_release released;
    bundle.Send();
  }
  return result;
}

BundleRpc& AsBundle(Shared<Rpc>& rpc) {
  Require(rpc->kind() == FrameHeader::kBundle, "this request is not a bundle");
  return static_cast<BundleRpc&>(*rpc);
}

nb::list ItemsOf(Shared<Rpc>& bundle) {
  nb::list items;
  for (const auto& [rpc, status] : AsBundle(bundle).items()) {
    items.append(
        nb::make_tuple(Shared<Rpc>{rpc}, status.code, TextOf(status.message), int(status.reason)));
  }
  return items;
}

void BindChannel(nb::module_& module) {
  using Self = Shared<Rpc>;
  nb::class_<Self>(module, "Rpc")
      .def_prop_ro("server", [](Self& self) { return self->envelope.server; })
      .def_prop_ro("method",
                   [](Self& self) {
                     if (self->kind() == FrameHeader::kBundle) return "Bundle";
                     return self->is_push() ? "Push" : "Pull";
                   })
      .def("items", ItemsOf)
      .def("remove", [](Self& self, Self& item) { AsBundle(self).Remove(*item); })
      .def_prop_ro("seconds_on_connection",
                   [](Self& self) {
                     return self->on_connection_since
                                ? 1e-9 * (Nanoseconds() - self->on_connection_since)
                                : 0;
                   })
      .def("request",
           [](Self& self) {
             return MakeBytes(self->Write(nullptr), [&](char* out) { self->Write(out); });
           })
      .def("succeed",
           [](Self& self, const nb::bytes& response) {
             const std::string_view bytes = ViewOf(response);
             nb::gil_scoped_release released;
             self->Succeed(bytes);
           })
      .def("note_failed_attempt",
           [](Self& self, int code, int reason) {
             self->NoteFailedAttempt({code, {}, Reason(reason)});
           })
      .def(
          "fail",
          [](Self& self, int code, const std::string& message) {
            self->Fail(Error(Code(code), message));
          },
          WithoutGil());

  nb::class_<Shared<Channel>>(module, "Channel")
      .def("__init__", [](Shared<Channel>* self,
                          size_t servers) { new (self) Shared<Channel>{Channel::Make(servers)}; })
      .def(
          "take",
          [](Shared<Channel>& self) -> std::optional<Self> {
            if (auto rpc = self->Take()) return Self{rpc};
            return std::nullopt;
          },
          WithoutGil())
      .def("open_connection",
           [](Shared<Channel>& self, size_t server, Dialled& dialled) {
             self->connections().Open(server, dialled.Take());
           })
      .def(
          "drop_connection",
          [](Shared<Channel>& self, size_t server) { self->connections().Drop(server); },
          WithoutGil())
      .def("has_connection",
           [](Shared<Channel>& self, size_t server) { return self->connections().IsOpen(server); })
      .def("longest_wait_on_connection",
           [](Shared<Channel>& self, size_t server) {
             return 1e-9 * self->connections().LongestWait(server);
           })
      .def("lsn_from_connection",
           [](Shared<Channel>& self, size_t server) { return self->connections().Lsn(server); })
      .def("set_takes_bundles", [](Shared<Channel>& self, size_t server,
                                   bool takes) { self->SetTakesBundles(server, takes); })
      .def("check_process", [](Shared<Channel>& self) { self->CheckProcess(); })
      .def(
          "interrupt", [](Shared<Channel>& self) { self->Interrupt(); }, WithoutGil())
      .def("close", [](Shared<Channel>& self) { self->Close(); }, WithoutGil());
}

void BindTransport(nb::module_& module) {
  using Self = Shared<Transport>;
  nb::class_<Self>(module, "Transport")
      .def_static("embedded",
                  [](Shared<Table>& table) { return Self{MakeEmbeddedTransport(table.pointer)}; })
      .def_static("remote",
                  [](Shared<Channel>& channel, uint64_t id, const std::string& name, size_t width) {
                    return Self{MakeRemoteTransport(channel.pointer, id, name, width)};
                  })
      .def(
          "flush", [](Self& self) { self->Drain(), self->RaiseFailedPush(); }, WithoutGil())
      .def("follow",
           [](Self& self, uint64_t generation, uint64_t step) { self->Follow(generation, step); })
      .def_prop_ro("generation", [](Self& self) { return self->generation(); })
      .def_prop_rw(
          "steps", [](Self& self) { return self->steps.load(); },
          [](Self& self, uint64_t steps) { self->steps = steps; });
}

}  // namespace

void BindClient(nb::module_& module) {
  BindChannel(module);
  BindTransport(module);
  using Self = Shared<TableClient>;
  using PlainRate = std::pair<double, uint64_t>;
  nb::class_<Self>(module, "TableClient")
      .def("__init__",
           [](Self* self, const std::string& name, const nb::dict& settings,
              Shared<Transport>& transport) {
             new (self)
                 Self{std::make_shared<TableClient>(name, ToSettings(settings), transport.pointer)};
           })
      .def("register", [](Self& self, uint64_t handle) { RegisterClient(handle, self.pointer); })
      .def("set_policy",
           [](Self& self, const nb::dict& settings, PlainRate rate, PlainRate wide) {
             self->SetPolicy(ToSettings(settings), {float(rate.first), rate.second},
                             {float(wide.first), wide.second});
           })
      .def("lookup", Lookup, WithoutGil())
      .def("start_pull", StartPull)
      .def("push", Push, WithoutGil())
      .def(
          "forget_prefetched", [](Self& self) { self->ForgetPrefetched(); }, WithoutGil())
      .def_prop_ro("skipped_steps", [](Self& self) { return self->skipped_steps.load(); })
      .def_prop_ro("prefetch_hits", [](Self& self) { return self->prefetch_hits.load(); });

  nb::class_<StartedPull>(module, "StartedPull")
      .def("wait", [](StartedPull& self) { return self.pull->Wait(); }, WithoutGil());
  module.def("in_one_bundle", InOneBundle);
  module.def("set_attach", [](nb::callable attach) {
    attach_in_python = attach.release().ptr();
    SetAttach(AttachThroughPython);
  });
}

}  // namespace tf_ps::python
