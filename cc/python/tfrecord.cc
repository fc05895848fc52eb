#include "cc/parsers/tfrecord.h"

#include "cc/python/bindings.h"

namespace tf_ps::python {

void BindTfRecord(nb::module_& module) {
  module.def("find_frames", [](const nb::bytes& bytes) {
    const std::string_view view = ViewOf(bytes);
    const auto frames = WithoutGilIfLarge(view.size(), [&] { return parsers::FindFrames(view); });
    auto packed = [](const std::vector<int32_t>& numbers) {
      return nb::bytes(numbers.data(), numbers.size() * sizeof(int32_t));
    };
    return nb::make_tuple(packed(frames.spans), packed(frames.damaged), frames.bytes_read,
                          frames.next_length);
  });
}

}  // namespace tf_ps::python
