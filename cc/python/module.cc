#include "cc/base/cgroup.h"
#include "cc/base/hash.h"
#include "cc/base/meters.h"
#include "cc/base/simd.h"
#include "cc/python/bindings.h"
#include "cc/table/memory_limit.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace tf_ps::python {
namespace {

void TranslateError(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A wait that Ctrl-C ended: the signal's own exception is the one to raise.
    if (error.code() == Code::kCancelled && PyErr_CheckSignals() < 0) return;
    const nb::object errors = nb::module_::import_("tf_ps.errors");
    if (error.reason() != Reason::kNone) {
      const nb::object type = errors.attr("PostponedError");
      return PyErr_SetObject(type.ptr(), type(TextOf(error.what()), int(error.reason())).ptr());
    }
    const bool late = error.code() == Code::kUnavailable || error.code() == Code::kDeadlineExceeded;
    const char* name = late                                       ? "ServerUnavailableError"
                       : error.code() == Code::kResourceExhausted ? "AllocationError"
                                                                  : "TableError";
    const nb::object type =
        error.code() == Code::kInvalidArgument ? nb::borrow(PyExc_ValueError) : errors.attr(name);
    PyErr_SetObject(type.ptr(), TextOf(error.what()).ptr());
  }
}

// glibc returns a freed buffer of megabytes to the kernel, and the next step then pays a page fault
// for every 4 KiB of it. A user's own settings win.
void KeepFreedMemory() {
#ifdef __GLIBC__
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  if (tunables && std::strstr(tunables, "glibc.malloc")) return;
  if (std::getenv("MALLOC_MMAP_THRESHOLD_") || std::getenv("MALLOC_TRIM_THRESHOLD_")) return;
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
#endif
}

void ReleaseFreedMemory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // tables in a user's globals live until the process ends
  nb::register_exception_translator(TranslateError);
  module.def("uses_avx2", UsesAvx2);
  module.def("meters", [] {
    nb::dict values;
    for (size_t i = 0; i < kMeterNames.size(); ++i) values[kMeterNames[i]] = ValueOf(Meter(i));
    return values;
  });
  module.def("keep_freed_memory", KeepFreedMemory);
  module.def("release_freed_memory", ReleaseFreedMemory, WithoutGil());
  module.def("set_memory_limit", SetMemoryLimit);
  module.def("check_room", CheckRoom);
  module.def("memory_in_use", PagePool::held_by_all);
  module.def("cgroup_memory", [] { return CgroupMemory(); });
  module.def(
      "route",
      [](Keys keys, uint32_t servers, Array<uint32_t> out) {
        Require(out.size() == keys.size(), "`out` must be as long as `keys`");
        for (size_t i = 0; i < keys.size(); ++i) out.data()[i] = ServerOf(keys.data()[i], servers);
      },
      WithoutGil());
  BindTable(module);
  BindSockets(module);
  BindClient(module);
  BindJournal(module);
  BindServer(module);
  BindReplication(module);
  BindServing(module);
  BindInterrupts(module);
  BindTfRecord(module);
  BindWord2vec(module);
}

}  // namespace tf_ps::python
