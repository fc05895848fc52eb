#include "cc/parsers/example_builder.h"

#include <limits>

#include "cc/base/error.h"
#include "cc/parsers/numbers.h"

namespace tf_ps::parsers {

std::string Quote(std::string_view token) {
  constexpr size_t kShown = 40;
  std::string shown(token.substr(0, kShown));
  std::replace_if(shown.begin(), shown.end(), [](unsigned char c) { return c < ' '; }, '?');
  return "'" + shown + (token.size() > kShown ? "...'" : "'");
}

ExampleBuilder::ExampleBuilder(std::string_view text, const std::vector<Field>& fields, Parsed& out)
    : text_(text), fields_(fields), out_(out), position_(fields.size()), seen_(fields.size()) {
  for (size_t i = 0; i < fields.size(); ++i) {
    Require(fields[i].width > 0, "slot ", fields[i].name, " has the width ", fields[i].width);
    switch (fields[i].kind) {
      case Kind::kIds:
        position_[i] = ids_.NewList();
        id_weights_.NewList();
        break;
      case Kind::kFloats:
        position_[i] = floats_.NewList();
        break;
      case Kind::kDense:
        position_[i] = dense_.size();
        dense_.resize(dense_.size() + fields[i].width);
        dense_fields_.push_back(i);
        break;
      case Kind::kText:
        position_[i] = text_spans_.size();
        text_spans_.resize(text_spans_.size() + 2);
        break;
      case Kind::kUnused:
        break;
      default:
        Require(false, "slot ", fields[i].name, " is of an unknown kind");
    }
  }
}

void ExampleBuilder::Start(std::string_view line) {
  ids_.Clear();
  floats_.Clear();
  if (!id_weights_.empty()) id_weights_.Clear();
  std::fill(dense_.begin(), dense_.end(), std::numeric_limits<float>::quiet_NaN());
  std::fill(text_spans_.begin(), text_spans_.end(), line.data() - text_.data());
  std::fill(seen_.begin(), seen_.end(), 0);
}

uint64_t ExampleBuilder::Id(size_t field, std::string_view token) const {
  if (uint64_t id; ParseId(token, id)) return id;
  float number;
  Fail(Code::kInvalidArgument, "slot ", Quote(fields_[field].name), " has ", Quote(token),
       ", but an id is a whole number below 2^64",
       ParseFloat(token, number) && token.find('.') != token.npos
           ? ". If the slot holds numbers, name it with --numeric"
           : "");
}

float ExampleBuilder::Float(size_t field, std::string_view token) const {
  if (float value; ParseFloat(token, value)) return value;
  Fail(Code::kInvalidArgument, "slot ", Quote(fields_[field].name), " has ", Quote(token),
       ", which is not a finite number");
}

template <class T>
void ExampleBuilder::AddToList(Lists<T>& lists, size_t field, T value) {
  if (lists.count(position_[field]) == fields_[field].width) {
    Fail(Code::kInvalidArgument, "slot ", Quote(fields_[field].name),
         " has more values than its limit of ", fields_[field].width);
  }
  lists.Add(position_[field], value);
}

void ExampleBuilder::Add(size_t field, std::string_view token) {
  switch (fields_[field].kind) {
    case Kind::kIds:
      if (const uint64_t id = token.empty() ? 0 : Id(field, token)) AddToList(ids_, field, id);
      break;
    case Kind::kFloats:
      if (!token.empty()) AddToList(floats_, field, Float(field, token));
      break;
    case Kind::kDense:
      if (const int32_t i = seen_[field]++; i < fields_[field].width && !token.empty()) {
        dense_[position_[field] + i] = Float(field, token);
      }
      break;
    case Kind::kText:
      if (seen_[field]++ > 0) {
        Fail(Code::kInvalidArgument, "slot ", Quote(fields_[field].name),
             " has several values, but must have one");
      }
      text_spans_[position_[field]] = token.data() - text_.data();
      text_spans_[position_[field] + 1] = token.data() + token.size() - text_.data();
      break;
    case Kind::kUnused:
      break;
  }
}

void ExampleBuilder::AddWeighted(size_t field, std::string_view index, std::string_view weight) {
  const uint64_t id = Id(field, index);
  const float value = Float(field, weight);
  if (std::isnan(value)) return;
  AddToList(ids_, field, id == 0 ? kLibsvmZeroKey : id);
  id_weights_.Add(position_[field], value);
}

void ExampleBuilder::Finish(int32_t line_number) {
  for (size_t field : dense_fields_) {
    if (seen_[field] != 0 && seen_[field] != fields_[field].width) {
      Fail(Code::kInvalidArgument, "slot ", Quote(fields_[field].name), " has ", seen_[field],
           " values, but must have ", fields_[field].width);
    }
  }
  auto append = [](auto& to, const auto& from) { to.insert(to.end(), from.begin(), from.end()); };
  out_.lines.push_back(line_number);
  ids_.AppendTo(out_.ids, out_.id_counts);
  floats_.AppendTo(out_.floats, out_.float_counts);
  if (!id_weights_.empty()) id_weights_.AppendTo(out_.id_weights);
  append(out_.dense, dense_);
  append(out_.text_spans, text_spans_);
}

}  // namespace tf_ps::parsers
