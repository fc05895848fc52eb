#ifndef CC_PYTHON_BINDINGS_H_
#define CC_PYTHON_BINDINGS_H_

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <memory>
#include <string_view>

#include "cc/base/error.h"
#include "cc/socket/stream.h"
#include "cc/table/settings.h"

namespace tf_ps::python {

namespace nb = nanobind;

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Keys = Array<const uint64_t>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// nanobind's own conversion to shared_ptr would need the GIL to let go, which a helper thread or a
// kernel may then wait for at exit. So Python holds a share, and C++ the object.
template <class T>
struct Shared {
  std::shared_ptr<T> pointer;
  T& operator*() const { return *pointer; }
  T* operator->() const { return pointer.get(); }
};

inline std::string_view ViewOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

inline std::vector<std::string_view> ViewsOf(const std::vector<nb::bytes>& list) {
  std::vector<std::string_view> views;
  for (const nb::bytes& bytes : list) views.push_back(ViewOf(bytes));
  return views;
}

// For text that came over the network.
inline nb::object TextOf(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

// Taking the GIL back can take longer than the work on a few bytes does.
template <class Work>
auto WithoutGilIfLarge(size_t bytes, Work work) {
  std::optional<nb::gil_scoped_release> released;
  if (bytes > 16 << 10) released.emplace();
  return work();
}

inline nb::bytes UnwrittenBytes(size_t size) {
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, size));
  if (!bytes.is_valid()) throw nb::python_error();
  return bytes;
}

// A new bytes object that `write(char*)` fills in, without the GIL.
template <class Write>
nb::bytes MakeBytes(size_t size, Write write) {
  nb::bytes bytes = UnwrittenBytes(size);
  WithoutGilIfLarge(size, [&, out = PyBytes_AsString(bytes.ptr())] { write(out); });
  return bytes;
}

inline nb::bytes BytesOf(std::string_view view) {
  return MakeBytes(view.size(), [&](char* out) { view.copy(out, view.size()); });
}

// A connection whose handshake is done, for one owner to take.
struct Dialled {
  std::unique_ptr<Stream> Take() {
    Require(stream != nullptr, "this connection has been taken already");
    return std::move(stream);
  }
  std::unique_ptr<Stream> stream;
};

// From the dictionary of TableSettings.to_native().
Settings ToSettings(const nb::dict& fields);

void BindTable(nb::module_& module);
void BindSockets(nb::module_& module);
void BindServer(nb::module_& module);
void BindClient(nb::module_& module);
void BindJournal(nb::module_& module);
void BindReplication(nb::module_& module);
void BindInterrupts(nb::module_& module);
void BindTfRecord(nb::module_& module);
void BindServing(nb::module_& module);
void BindWord2vec(nb::module_& module);

}  // namespace tf_ps::python

#endif  // CC_PYTHON_BINDINGS_H_
