// Lets any thread see a Ctrl-C. Python handles signals on its main thread only, and not while that
// thread is inside a TensorFlow kernel.

#include <signal.h>

#include <atomic>
#include <cstring>

#include "cc/python/bindings.h"

namespace tf_ps::python {
namespace {

std::atomic<uint64_t> received{0};
std::atomic<void (*)(int)> pythons_handler{nullptr};
uint64_t handled = 0;  // under the GIL, as is `asking`
bool asking = false;

void CountAndPassOn(int number) {
  ++received;
  pythons_handler.load()(number);
}

// The first Python code to run after an interrupted kernel is the constructor of TensorFlow's
// error. KeyboardInterrupt is raised in there, and TensorFlow's bindings turn it into a
// RuntimeError.
bool TensorFlowSwallowedIt() {
  PyObject *type, *value, *traceback;
  PyErr_GetExcInfo(&type, &value, &traceback);
  const nb::object owners[] = {nb::steal(type), nb::steal(value), nb::steal(traceback)};
  if (type != PyExc_RuntimeError) return false;
  const nb::object text = nb::steal(PyObject_Str(value));
  const char* message = text ? PyUnicode_AsUTF8AndSize(text.ptr(), nullptr) : nullptr;
  if (!message) PyErr_Clear();
  return message && std::strstr(message, "REPLACED BY KeyboardInterrupt");
}

// Runs on the main thread, right after that has got round to its signals.
int NoteHandled(void* count) {
  handled = reinterpret_cast<uintptr_t>(count);
  asking = false;
  if (!TensorFlowSwallowedIt()) return 0;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyException_SetCause(value, nullptr);  // as `from None`
  PyErr_Restore(type, value, traceback);
  return -1;
}

// Call it regularly while SIGINT has a handler in Python, since signal.signal() displaces this one.
// Returns how many it has seen, and whether the main thread has yet to learn of the last.
std::pair<uint64_t, bool> WatchInterrupts() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  const auto handler = action.sa_handler;
  const bool plain = !(action.sa_flags & SA_SIGINFO) && handler != SIG_DFL && handler != SIG_IGN;
  // Never in front of a later library's handler, which may itself pass the signal on to this one.
  if (plain && (!pythons_handler || handler == pythons_handler)) {
    pythons_handler = handler;
    action.sa_handler = CountAndPassOn;
    sigaction(SIGINT, &action, nullptr);
  }
  const uint64_t count = received;
  const bool overlooked = asking;
  if (count != handled && !asking) {
    asking = Py_AddPendingCall(NoteHandled, reinterpret_cast<void*>(count)) == 0;
  }
  return {count, overlooked};
}

}  // namespace

void BindInterrupts(nb::module_& module) { module.def("watch_interrupts", WatchInterrupts); }

}  // namespace tf_ps::python
