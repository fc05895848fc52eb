// The two ends of a data connection's handshake, pipes, and the all-reduce over those.

#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "cc/python/bindings.h"
#include "cc/socket/all_reduce.h"

namespace tf_ps::python {
namespace {

std::string StringOf(const nb::bytes& bytes) { return std::string(ViewOf(bytes)); }

void Send(Shared<Pipe>& self, const std::vector<nb::bytes>& parts) {
  std::vector<std::string_view> views;
  size_t size = 0;
  for (const nb::bytes& part : parts) size += views.emplace_back(ViewOf(part)).size();
  nb::gil_scoped_release released;
  Buffer<char> message;
  message.reserve(size);
  for (const std::string_view view : views) Append(message, view);
  self->Send(std::move(message));
}

std::optional<nb::bytes> Receive(Shared<Pipe>& self) {
  const std::optional<Buffer<char>> message = [&] {
    nb::gil_scoped_release released;
    return self->Receive();
  }();
  if (!message) return std::nullopt;
  return BytesOf(tf_ps::ViewOf(*message));
}

}  // namespace

void BindSockets(nb::module_& module) {
  module.def("has_tls", HasTls);
  nb::class_<TlsContext>(module, "Tls")
      .def_static("of_server", TlsContext::OfServer)
      .def_static("self_signed", TlsContext::SelfSigned)
      .def_prop_ro("fingerprint",
                   [](const TlsContext& self) { return BytesOf(self.fingerprint()); });
  nb::class_<Listener::Settings>(module, "ListenerSettings")
      .def(
          "__init__",
          [](Listener::Settings* self, const nb::bytes& greeting,
             const std::vector<nb::bytes>& keys, std::optional<TlsContext> tls,
             size_t most_handshakes) {
            new (self) Listener::Settings{StringOf(greeting), {}, tls, most_handshakes};
            for (const nb::bytes& key : keys) self->keys.push_back(StringOf(key));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg());

  nb::class_<Dialled>(module, "Dialled");
  module.def("dial", [](int socket, const nb::bytes& greeting, const nb::bytes& key,
                        const nb::bytes& fingerprint, double seconds) {
    const Offer offer{StringOf(greeting), StringOf(key), StringOf(fingerprint)};
    nb::gil_scoped_release released;
    return Dialled{Dial(Descriptor(socket), offer, seconds)};
  });

  nb::class_<Shared<Pipe>>(module, "Pipe")
      .def("__init__",
           [](Shared<Pipe>* self, Dialled& dialled) {
             new (self) Shared<Pipe>{std::make_shared<Pipe>(dialled.Take())};
           })
      .def("send", Send)
      .def("receive", Receive)
      .def("close", [](Shared<Pipe>& self, double seconds) { self->Close(seconds); }, WithoutGil());
  nb::class_<PipeListener>(module, "PipeListener")
      .def("__init__",
           [](PipeListener* self, int socket, const Listener::Settings& settings) {
             new (self) PipeListener(Descriptor(socket), settings);
           })
      .def(
          "accept",
          [](PipeListener& self) -> std::optional<Shared<Pipe>> {
            if (auto pipe = self.Accept()) return Shared<Pipe>{pipe};
            return std::nullopt;
          },
          WithoutGil())
      .def("close", &PipeListener::Close, WithoutGil());

  nb::class_<Shared<AllReduce>>(module, "AllReduce")
      .def_static("partners_of", AllReduce::PartnersOf)
      .def("__init__",
           [](Shared<AllReduce>* self, size_t rank, size_t size,
              const std::map<size_t, Shared<Pipe>>& given) {
             AllReduce::Pipes pipes;
             for (const auto& [partner, pipe] : given) pipes[partner] = pipe.pointer;
             new (self) Shared<AllReduce>{std::make_shared<AllReduce>(rank, size, pipes)};
           })
      .def("close", [](Shared<AllReduce>& self) { self->Close(); }, WithoutGil());
  module.def("set_all_reduce", [](Shared<AllReduce>& given) { SetAllReduce(given.pointer); });
  module.def("has_all_reduce", [] { return TheAllReduce() != nullptr; });
}

}  // namespace tf_ps::python
