// The pulls, pushes and bundles that a server receives.

#include "cc/net/bundle_messages.h"
#include "cc/net/frames.h"
#include "cc/python/bindings.h"

namespace tf_ps::python {
namespace {

// A request, and the bytes or the memoryview that it points into.
template <class Request>
struct Owning : Request {
  Owning(std::string_view bytes, nb::object owner) : Request(bytes), message(std::move(owner)) {}
  nb::object message;
};
using Pull = Owning<ReceivedPull>;
using Push = Owning<ReceivedPush>;

template <class Request>
nb::list Unbundle(const std::vector<std::string_view>& items, const nb::bytes& message) {
  const nb::object whole = nb::steal(PyMemoryView_FromObject(message.ptr()));
  if (!whole) throw nb::python_error();
  nb::list requests;
  for (const std::string_view item : items) {
    const size_t start = item.data() - message.c_str();
    requests.append(Request(item, whole[nb::slice(start, start + item.size())]));
  }
  return requests;
}

nb::tuple ReadBundle(const nb::bytes& message) {
  const ReceivedBundle bundle(ViewOf(message));
  return nb::make_tuple(Unbundle<Push>(bundle.pushes, message),
                        Unbundle<Pull>(bundle.pulls, message));
}

// Each item is a status code and its message, or a pull and its table.
nb::tuple RespondToBundle(const nb::list& items, uint32_t servers, const std::string& lsn) {
  BundleResponse response(servers, lsn);
  for (const nb::handle item : items) {
    const nb::object first = item[0], second = item[1];
    if (nb::isinstance<Pull>(first)) {
      response.Add(nb::cast<const Pull&>(first), *nb::cast<Shared<Table>&>(second));
    } else {
      response.Add({nb::cast<int>(first), nb::cast<std::string>(second)});
    }
  }
  nb::bytes message;
  for (bool whole = false; !whole;) {
    message = MakeBytes(response.size(), [&](char* out) { whole = response.Write(out); });
  }
  nb::list codes;
  for (size_t i = 0; i < items.size(); ++i) codes.append(response.code(i));
  return nb::make_tuple(message, codes);
}

nb::bytes SumPushes(const nb::list& pushes, Shared<Table>& table) {
  std::vector<const ReceivedPush*> parts;
  for (const nb::handle push : pushes) parts.push_back(nb::cast<const Push*>(push));
  const OwnedUpdate sum = [&] {
    nb::gil_scoped_release released;
    return ReceivedPush::Sum(parts, *table);
  }();
  auto write = [&, width = table->settings().width()](char* out) {
    return WritePushRequest(parts[0]->envelope, sum.view(), width, {0, sum.keys.size(), {}}, out);
  };
  return MakeBytes(write(nullptr), write);
}

// Receives each frame straight into the bytes object that will hold it.
struct FrameReceiver {
  nb::object Read(int socket) {
    if (!reader.ReadHeader(socket)) return nb::none();
    const FrameHeader header = reader.header();
    if (!body) body = UnwrittenBytes(header.size);
    char* const bytes = PyBytes_AS_STRING(body.ptr());
    if (!WithoutGilIfLarge(header.size, [&] { return reader.ReadBody(socket, bytes); }))
      return nb::none();
    return nb::make_tuple(header.id, header.kind, std::exchange(body, {}));
  }

  FrameReader reader;
  nb::object body;
};

template <class Request>
nb::class_<Request> BindRequest(nb::module_& module, const char* name) {
  return nb::class_<Request>(module, name)
      .def("__init__",
           [](Request* self, const nb::bytes& message) {
             new (self) Request(ViewOf(message), message);
           })
      .def_ro("message", &Request::message)
      .def_prop_ro("envelope", [](const Request& self) {
        const Envelope& e = self.envelope;
        return nb::make_tuple(e.table_id, TextOf(e.table_name), e.server, e.session, e.sequence,
                              e.settled);
      });
}

}  // namespace

void BindRequests(nb::module_& module) {
  BindRequest<Pull>(module, "ReceivedPull")
      .def("respond", [](const Pull& self, Shared<Table>& table, uint32_t servers) {
        return MakeBytes(self.ResponseSize(*table),
                         [&](char* out) { self.Respond(*table, servers, out); });
      });
  BindRequest<Push>(module, "ReceivedPush")
      .def(
          "apply",
          [](const Push& self, Shared<Table>& table, uint32_t servers) {
            self.Apply(*table, servers);
          },
          WithoutGil())
      .def_prop_ro("replica", [](const Push& self) {
        const ReplicaPart& r = self.replica;
        return nb::make_tuple(r.group, r.step, r.rank, r.size, r.piece, r.more);
      });
  nb::class_<FrameReceiver>(module, "FrameReader")
      .def(nb::init<>())
      .def("read", &FrameReceiver::Read);
  module.attr("MOST_IN_BUNDLE") = kMostInBundle;
  module.def("sum_pushes", SumPushes);
  module.def("read_bundle", ReadBundle);
  module.def("respond_to_bundle", RespondToBundle);
}

}  // namespace tf_ps::python
