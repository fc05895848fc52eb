// Just enough of protobuf's wire format for Pull, Push, Bundle and their journal entries.
//
// libprotobuf would clash with the copy inside TensorFlow, and would copy each payload twice more.
#ifndef CC_NET_PROTOBUF_H_
#define CC_NET_PROTOBUF_H_

#include <cstring>
#include <string_view>

#include "cc/base/error.h"
#include "cc/base/simd.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "payloads are sent as they lie in memory");

namespace tf_ps::protobuf {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

// Given no buffer, it only measures.
class Writer {
 public:
  explicit Writer(char* out) : out_(out) {}
  size_t size() const { return size_; }

  void Varint(uint32_t field, uint64_t value) { Tag(field, kVarint), Number(value); }
  void Fixed64(uint32_t field, uint64_t value) { Tag(field, kFixed64), Raw(&value, 8); }
  void Float(uint32_t field, float value) { Tag(field, kFixed32), Raw(&value, 4); }
  void String(uint32_t field, std::string_view text) {
    Tag(field, kBytes), Number(text.size()), Raw(text.data(), text.size());
  }

  // Room for a payload, or null when measuring. A filler in `padding_field` starts it at a multiple
  // of 8, so that the reader can use it where it lies.
  char* Payload(uint32_t field, size_t bytes, uint32_t padding_field) {
    Writer prefix(nullptr);
    prefix.String(padding_field, ""), prefix.Tag(field, kBytes), prefix.Number(bytes);
    String(padding_field, std::string_view("\0\0\0\0\0\0\0", -(size_ + prefix.size_) % 8));
    Tag(field, kBytes), Number(bytes);
    size_ += bytes;
    return out_ ? out_ + size_ - bytes : nullptr;
  }

 private:
  void Raw(const void* data, size_t bytes) {
    if (out_ && bytes) std::memcpy(out_ + size_, data, bytes);
    size_ += bytes;
  }
  void Number(uint64_t value) {
    do {
      const uint8_t byte = (value & 0x7F) | (value >= 0x80 ? 0x80 : 0);
      Raw(&byte, 1);
    } while (value >>= 7);
  }
  void Tag(uint32_t field, WireType type) { Number(field << 3 | type); }

  char* out_;
  size_t size_ = 0;
};

// The message that `write(Writer&)` makes.
template <class Write>
std::string Encode(Write write) {
  Writer measuring(nullptr);
  write(measuring);
  std::string message(measuring.size(), 0);
  Writer writer(message.data());
  write(writer);
  return message;
}

// Steps through a message's fields. Throws if it is malformed, and never reads past its end.
class Reader {
 public:
  explicit Reader(std::string_view message) : rest_(message) {}

  bool Next() {
    if (rest_.empty()) return false;
    const uint64_t tag = Number();
    field_ = tag >> 3;
    type_ = tag & 7;
    Require(type_ <= kBytes || type_ == kFixed32, "malformed message: unknown wire type");
    number_ = 0;
    if (type_ == kVarint) {
      number_ = Number();
    } else {
      bytes_ = Take(type_ == kBytes ? Number() : type_ == kFixed64 ? 8 : 4);
      if (type_ != kBytes) std::memcpy(&number_, bytes_.data(), bytes_.size());
    }
    return true;
  }

  uint64_t field() const { return field_; }
  uint64_t Varint() const { return Expect(kVarint), number_; }
  uint64_t Fixed64() const { return Expect(kFixed64), number_; }
  float Float() const { return Expect(kFixed32), BitCast<float>(static_cast<uint32_t>(number_)); }
  std::string_view Bytes() const { return Expect(kBytes), bytes_; }

 private:
  void Expect(WireType type) const {
    Require(type_ == type, "malformed message: field ", field_, " has the wrong type");
  }
  std::string_view Take(uint64_t bytes) {
    Require(bytes <= rest_.size(), "malformed message: it ends inside a field");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }
  uint64_t Number() {
    uint64_t value = 0;
    for (int shift = 0;; shift += 7) {
      Require(shift < 64, "malformed message: a number is too long");
      const uint8_t byte = Take(1)[0];
      value |= uint64_t{byte & 0x7Fu} << shift;
      if (byte < 0x80) return value;
    }
  }

  std::string_view rest_, bytes_;
  uint64_t field_ = 0, number_ = 0;
  uint8_t type_ = 0;
};

}  // namespace tf_ps::protobuf

#endif  // CC_NET_PROTOBUF_H_
