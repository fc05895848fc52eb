// A table's releases, for prediction.

#include "cc/client/embedded_transport.h"
#include "cc/python/bindings.h"
#include "cc/server/hosted_tables.h"
#include "cc/serving/serving_rows.h"

namespace tf_ps::python {

void BindServing(nb::module_& module) {
  using serving::ServingRows;
  using Rows = Shared<const ServingRows>;
  using Builder = ServingRows::Builder;
  nb::class_<Rows>(module, "ServingRows")
      .def_prop_ro("bytes", [](Rows& self) { return self->bytes(); })
      .def("host", [](Rows& self, Shared<HostedTables>& tables,
                      uint64_t id) { tables->AddServingRows(id, self.pointer); })
      .def("transport",
           [](Rows& self) { return Shared<Transport>{MakeReadOnlyTransport(self.pointer)}; });

  nb::class_<Builder>(module, "ServingRowsBuilder")
      .def(
          "__init__",
          [](Builder* self, size_t dim, bool wide, bool counts, bool int8,
             std::optional<Rows> parent, double wide_halvings, double vector_halvings) {
            new (self) Builder({dim, wide, counts, int8}, parent ? parent->pointer : nullptr,
                               {wide_halvings, vector_halvings});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def(
          "add",
          [](Builder& self, Keys keys, Array<const float> values) {
            Require(
                values.size() == 0 || values.size() == keys.size() * self.format().value_count(),
                "each key needs ", self.format().value_count(), " values");
            self.Add(keys.data(), keys.size(), values.size() ? values.data() : nullptr);
          },
          WithoutGil())
      .def("finish", [](Builder& self) { return Rows{self.Finish()}; }, WithoutGil());
}

}  // namespace tf_ps::python
