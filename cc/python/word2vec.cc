#include "cc/python/bindings.h"
#include "cc/word2vec/class_sampler.h"
#include "cc/word2vec/class_tree.h"
#include "cc/word2vec/contexts.h"
#include "cc/word2vec/word_index.h"

namespace tf_ps::python {

using word2vec::WordIndex;

void BindWord2vec(nb::module_& module) {
  nb::class_<WordIndex>(module, "WordIndex")
      .def(nb::init<>())
      .def("__len__", &WordIndex::size)
      .def("count",
           [](WordIndex& index, const nb::bytes& text) {
             const std::string_view view = ViewOf(text);
             nb::gil_scoped_release released;
             index.Count(view);
           })
      .def("encode",
           [](const WordIndex& index, const nb::bytes& text, Array<int32_t> out) {
             const std::string_view view = ViewOf(text);
             Require(out.size() >= view.size(), "`out` must have room for a number for each byte");
             nb::gil_scoped_release released;
             return index.Encode(view, out.data());
           })
      .def("counts",
           [](const WordIndex& index) {
             return nb::bytes(index.counts().data(), index.size() * sizeof(int64_t));
           })
      .def("words", [](const WordIndex& index, Array<const int64_t> numbers) {
        nb::list found;
        for (size_t i = 0; i < numbers.size(); ++i) {
          const size_t number = numbers.data()[i];
          Require(number < index.size(), "there is no word number ", number);
          found.append(nb::str(index.word(number).data(), index.word(number).size()));
        }
        return found;
      });

  module.def(
      "fill_contexts",
      [](Array<const int32_t> text, Array<const int64_t> places, Array<const int32_t> radii,
         size_t window, Array<int32_t> out) {
        Require(radii.size() == places.size() && out.size() == places.size() * 2 * window,
                "each place needs a radius and a line of `out`");
        word2vec::FillContexts(text.data(), text.size(), places.data(), radii.data(), places.size(),
                               window, out.data());
      },
      WithoutGil());
  module.def(
      "build_aliases",
      [](Array<const double> weights, Array<int32_t> out) {
        Require(out.size() == 2 * weights.size(), "`out` needs two numbers for each class");
        word2vec::BuildAliases(weights.data(), weights.size(),
                               reinterpret_cast<word2vec::Alias*>(out.data()));
      },
      WithoutGil());
  module.def(
      "build_huffman_tree",
      [](Array<const double> counts, Array<int32_t> links, Array<int32_t> depths) {
        Require(links.size() + 1 == 2 * counts.size() && depths.size() == counts.size(),
                "`links` needs a number for each node, and `depths` one for each class");
        word2vec::BuildHuffmanTree(counts.data(), counts.size(), links.data(), depths.data());
      },
      WithoutGil());
}

}  // namespace tf_ps::python
