#include "cc/parsers/slot_parser.h"

#include <unordered_map>

#include "cc/base/error.h"
#include "cc/parsers/example_builder.h"
#include "cc/parsers/numbers.h"
#include "cc/parsers/words.h"

namespace tf_ps::parsers {
namespace {

// Short lines of a layout with thousands of slots would otherwise turn a megabyte into gigabytes.
constexpr size_t kMostFixedOutput = 1 << 22;
constexpr size_t kMostProblems = 1024;

class Tokens {
 public:
  explicit Tokens(std::string_view line) : at_(line.data()), end_(at_ + line.size()) {}

  // Empty at the end of the line.
  std::string_view Next() {
    const char* at = at_;
    while (at != end_ && IsSpace(*at)) ++at;
    const char* begin = at;
    while (end_ - at >= 16) {
      // Two words without a branch between them, since most tokens end in either.
      const size_t first = FindLowByte(Load(at)), second = FindLowByte(Load(at + 8));
      const size_t length = first + (second & -(first / 8));
      at += length;
      if (length == 16) continue;
      if (*at != ' ') break;
      at_ = at + 1;
      return {begin, static_cast<size_t>(at - begin)};
    }
    while (at != end_ && !IsSpace(*at)) ++at;
    at_ = at;
    return {begin, static_cast<size_t>(at - begin)};
  }

 private:
  // The position of the first space or control character, or 8.
  static size_t FindLowByte(uint64_t word) {
    const uint64_t marks = (word - EveryByte(' ' + 1)) & ~word & EveryByte(0x80);
    return (__builtin_ctzll(marks >> 7 | uint64_t{1} << 63) + 1) / 8;
  }
  static bool IsSpace(unsigned char c) { return c <= ' ' && (c == ' ' || c == '\t' || c == '\r'); }

  const char *at_, *end_;
};

size_t FindColon(std::string_view token) {
  const size_t early = FindByte(LoadStart(token), ':');
  return early < 8 ? early : token.find(':', 8);
}

class FieldNames {
 public:
  explicit FieldNames(const std::vector<Field>& fields) : fields_(fields) {
    for (const Field& field : fields) {
      index_.emplace(field.name, starts_.size());
      starts_.push_back(LoadStart(field.name));
    }
  }

  // -1 for an unknown name. Most files repeat a slot or go on to the next, so try those first.
  int Find(std::string_view name) {
    const uint64_t start = LoadStart(name);
    auto is = [&](size_t field) {
      return starts_[field] == start && fields_[field].name.size() == name.size() &&
             (name.size() <= 8 || fields_[field].name == name);
    };
    if (is(last_)) return last_;
    if (const size_t next = last_ + 1 == fields_.size() ? 0 : last_ + 1; is(next))
      return last_ = next;
    const auto found = index_.find(name);
    if (found == index_.end()) return -1;
    return last_ = found->second;
  }

 private:
  const std::vector<Field>& fields_;
  std::unordered_map<std::string_view, size_t> index_;
  std::vector<uint64_t> starts_;
  size_t last_ = 0;
};

class Parser {
 public:
  Parser(std::string_view text, Syntax syntax, const std::vector<Field>& fields, int leading)
      : text_(text),
        syntax_(syntax),
        fields_(fields),
        leading_(leading),
        names_(fields),
        example_(text, fields, out_) {
    if (syntax < Syntax::kLibsvm) return;
    auto holds_ids = [](const Field& field) { return field.kind == Kind::kIds; };
    Require(leading < 0 || !holds_ids(fields[leading]),
            "the first token of a libsvm or libffm line cannot be an id");
    if (syntax != Syntax::kLibsvm) return;
    Require(std::count_if(fields.begin(), fields.end(), holds_ids) == 1,
            "libsvm lines have one slot of ids");
    libsvm_slot_ = std::find_if(fields.begin(), fields.end(), holds_ids) - fields.begin();
  }

  Parsed Run() && {
    while (out_.bytes_read < text_.size() && out_.problems.size() < kMostProblems &&
           out_.lines.size() * example_.fixed_size() < kMostFixedOutput) {
      const size_t end = std::min(text_.find('\n', out_.bytes_read), text_.size());
      try {
        ReadLine(text_.substr(out_.bytes_read, end - out_.bytes_read));
      } catch (const Error& error) {
        out_.bad_lines.push_back(out_.lines_read);
        out_.problems.push_back(error.what());
      }
      out_.bytes_read = std::min(end + 1, text_.size());
      ++out_.lines_read;
    }
    return std::move(out_);
  }

 private:
  void ReadLine(std::string_view line) {
    if (syntax_ >= Syntax::kLibsvm) line = line.substr(0, line.find('#'));
    if (Tokens(line).Next().empty()) return;
    example_.Start(line);
    syntax_ == Syntax::kCounted ? ReadGroups(Tokens(line)) : ReadPairs(Tokens(line));
    example_.Finish(out_.lines_read);
  }

  void ReadGroups(Tokens tokens) {
    for (size_t field = 0; field < fields_.size(); ++field) {
      const std::string_view head = tokens.Next();
      uint64_t count;
      if (head.empty()) {
        Fail(Code::kInvalidArgument, "the line ends before slot ", Quote(fields_[field].name),
             ": expected ", fields_.size(), " slots, found ", field);
      }
      if (!ParseUnsigned(head, count)) {
        Fail(Code::kInvalidArgument, "slot ", Quote(fields_[field].name),
             " must start with the count of its values, but starts with ", Quote(head));
      }
      for (uint64_t i = 0; i < count; ++i) {
        const std::string_view token = tokens.Next();
        if (token.empty()) {
          Fail(Code::kInvalidArgument, "slot ", Quote(fields_[field].name), " announces ", count,
               " values, but the line ends after ", i);
        }
        if (count == 1 && token == "0" && MayBeWrittenEmpty(fields_[field])) break;
        example_.Add(field, token);
      }
    }
    if (const std::string_view extra = tokens.Next(); !extra.empty()) {
      Fail(Code::kInvalidArgument, "the line goes on with ", Quote(extra),
           " after the last of its ", fields_.size(), " slots, ", Quote(fields_.back().name));
    }
  }

  // Paddle writes an empty slot as "1 0". Where one number is a valid value, that is the number 0.
  static bool MayBeWrittenEmpty(const Field& field) {
    return field.kind == Kind::kDense && field.width > 1;
  }

  void ReadPairs(Tokens tokens) {
    std::string_view token = tokens.Next();
    if (leading_ >= 0 && token.find(':') == token.npos) {
      example_.Add(leading_, token);
      token = tokens.Next();
    }
    std::string_view unknown;
    bool any_known = false;
    for (; !token.empty(); token = tokens.Next()) {
      const size_t colon = Colon(token), after = colon + 1;
      const bool reversed = syntax_ == Syntax::kValueName;
      const size_t left = colon, right = token.size() - after;
      const std::string_view name(token.data() + (reversed ? after : 0), reversed ? right : left);
      const std::string_view value(token.data() + (reversed ? 0 : after), reversed ? left : right);
      if (syntax_ == Syntax::kLibsvm) {
        if (name != "qid") example_.AddWeighted(libsvm_slot_, name, value);
      } else if (const int field = names_.Find(name); field >= 0) {
        any_known = true;
        syntax_ == Syntax::kLibffm ? AddTriple(field, token, value) : example_.Add(field, value);
      } else if (unknown.empty()) {
        unknown = name;
      }
    }
    if (unknown.empty()) return;
    if (!any_known) {
      Fail(Code::kInvalidArgument, "none of the line's slots is known; the first is ",
           Quote(unknown));
    }
    if (out_.unknown_name.empty()) out_.unknown_name = Quote(unknown);
  }

  // A field of numbers or text takes the value, and has no use for the index.
  void AddTriple(size_t field, std::string_view token, std::string_view rest) {
    const size_t colon = FindColon(rest);
    if (colon == rest.npos) Expected(token);
    const std::string_view index = rest.substr(0, colon), value = rest.substr(colon + 1);
    fields_[field].kind == Kind::kIds ? example_.AddWeighted(field, index, value)
                                      : example_.Add(field, value);
  }

  [[noreturn]] void Expected(std::string_view token) const {
    static constexpr const char* kForms[] = {"", "slot:value", "value:slot", "index:value",
                                             "field:index:value"};
    Fail(Code::kInvalidArgument, "expected ", kForms[int(syntax_)], ", found ", Quote(token));
  }

  size_t Colon(std::string_view token) const {
    const bool reversed = syntax_ == Syntax::kValueName;
    // From the name's end: names are short, and hold no colon.
    const size_t colon = reversed ? token.rfind(':') : FindColon(token);
    if (colon == token.npos || colon == (reversed ? token.size() - 1 : 0)) Expected(token);
    return colon;
  }

  const std::string_view text_;
  const Syntax syntax_;
  const std::vector<Field>& fields_;
  const int leading_;
  int libsvm_slot_ = -1;
  FieldNames names_;
  Parsed out_;
  ExampleBuilder example_;
};

}  // namespace

Parsed ParseSlots(std::string_view text, Syntax syntax, const std::vector<Field>& fields,
                  int leading) {
  Require(text.size() < INT32_MAX, "slot text must come in pieces below 2 GiB");
  Require(syntax >= Syntax::kCounted && syntax <= Syntax::kLibffm, "unknown slot syntax");
  Require(!fields.empty(), "the list of slots is empty");
  Require(leading < static_cast<int>(fields.size()), "the leading field is not in the list");
  return Parser(text, syntax, fields, leading).Run();
}

}  // namespace tf_ps::parsers
