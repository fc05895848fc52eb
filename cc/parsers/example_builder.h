// Collects the values of one line, in any order, and appends them to the output only if all is
// well.
#ifndef CC_PARSERS_EXAMPLE_BUILDER_H_
#define CC_PARSERS_EXAMPLE_BUILDER_H_

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "cc/parsers/slot_parser.h"

namespace tf_ps::parsers {

// `token` in quotes, cut to a length that suits a message.
std::string Quote(std::string_view token);

// Add, AddWeighted and Finish throw tf_ps::Error with what is wrong with the line.
class ExampleBuilder {
 public:
  ExampleBuilder(std::string_view text, const std::vector<Field>& fields, Parsed& out);

  void Start(std::string_view line);
  void Add(size_t field, std::string_view token);
  void AddWeighted(size_t field, std::string_view index, std::string_view weight);
  void Finish(int32_t line_number);

  // How many numbers an example takes in the output, however short its line.
  size_t fixed_size() const { return fields_.size() + dense_.size(); }

 private:
  template <class T>
  class Lists {
   public:
    size_t NewList() {
      counts_.push_back(0);
      return counts_.size() - 1;
    }
    int32_t count(size_t list) const { return counts_[list]; }
    bool empty() const { return values_.empty(); }
    void Clear() {
      values_.clear();
      std::fill(counts_.begin(), counts_.end(), 0);
    }
    void Add(size_t list, T value) {
      auto& entry = values_.emplace_back();
      entry.first = list;
      entry.second = value;
      ++counts_[list];
    }
    void AppendTo(std::vector<T>& values) {
      next_.resize(counts_.size());
      size_t end = values.size();
      for (size_t i = 0; i < counts_.size(); end += counts_[i++]) next_[i] = end;
      values.resize(end);
      for (const auto& [list, value] : values_) values[next_[list]++] = value;
    }
    void AppendTo(std::vector<T>& values, std::vector<int32_t>& counts) {
      AppendTo(values);
      counts.insert(counts.end(), counts_.begin(), counts_.end());
    }

   private:
    std::vector<std::pair<size_t, T>> values_;
    std::vector<int32_t> counts_;
    std::vector<size_t> next_;
  };

  uint64_t Id(size_t field, std::string_view token) const;
  float Float(size_t field, std::string_view token) const;
  template <class T>
  void AddToList(Lists<T>& lists, size_t field, T value);

  std::string_view text_;
  const std::vector<Field>& fields_;
  Parsed& out_;
  std::vector<size_t> position_;  // of each field among those of its kind
  std::vector<size_t> dense_fields_;

  Lists<uint64_t> ids_;
  Lists<float> floats_, id_weights_;
  std::vector<float> dense_;
  std::vector<int32_t> text_spans_, seen_;
};

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_EXAMPLE_BUILDER_H_
