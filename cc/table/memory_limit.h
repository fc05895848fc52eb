// A bound on the rows of all tables of this process, so that a server refuses new keys before the
// kernel ends it.
#ifndef CC_TABLE_MEMORY_LIMIT_H_
#define CC_TABLE_MEMORY_LIMIT_H_

#include "cc/table/table.h"

namespace tf_ps {

// There is none until this is called.
void SetMemoryLimit(uint64_t bytes);

// Throws if giving whole rows to those `keys` that lack one could pass the limit. They are `stride`
// bytes apart.
void CheckRoomFor(const Table::View& table, const void* keys, size_t count, size_t stride);

}  // namespace tf_ps

#endif  // CC_TABLE_MEMORY_LIMIT_H_
