#ifndef CC_PARSERS_FINGERPRINT_H_
#define CC_PARSERS_FINGERPRINT_H_

#include <cstdint>
#include <string_view>

namespace tf_ps::parsers {

// The function that tf.fingerprint computes: Geoff Pike's FarmHash Fingerprint64, which is frozen.
//
// TensorFlow's C API does not offer it, and going through a string tensor to the stock op takes as
// long as all the rest of reading a Criteo row. A test compares the two at every length.
uint64_t Fingerprint(std::string_view text);

}  // namespace tf_ps::parsers

#endif  // CC_PARSERS_FINGERPRINT_H_
