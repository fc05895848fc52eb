#ifndef CC_BASE_CRC32C_H_
#define CC_BASE_CRC32C_H_

#include <cstdint>
#include <string_view>

namespace tf_ps {

// The Castagnoli checksum of `bytes`, following on from that of `earlier` ones.
uint32_t Crc32c(std::string_view bytes, uint32_t earlier = 0);

}  // namespace tf_ps

#endif  // CC_BASE_CRC32C_H_
