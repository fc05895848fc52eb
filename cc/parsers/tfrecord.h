// Finds the records in the bytes of a TFRecord file, and checks them.
//
// TensorFlow parses what is in them. Its own record reader takes only a path, so it cannot serve
// object stores or converters, and it stops at the first damaged record.
#ifndef CC_PARSERS_TFRECORD_H_
#define CC_PARSERS_TFRECORD_H_

#include <cstdint>
#include <string_view>
#include <vector>

namespace tf_ps::parsers {

// A record is its length in 8 bytes, their checksum in 4, the data, and its checksum in 4.
struct Frames {
  std::vector<int32_t> spans;    // [record, begin and end of its data]
  std::vector<int32_t> damaged;  // those of the records whose data does not match its checksum
  size_t bytes_read = 0;
  // Of the record at `bytes_read`: 0 until its first 12 bytes are there, and -1 if those are bad.
  int64_t next_length = 0;
};

// `bytes` begins with a record, and may end anywhere.
Frames FindFrames(std::string_view bytes);

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_TFRECORD_H_
