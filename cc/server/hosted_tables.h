#ifndef CC_SERVER_HOSTED_TABLES_H_
#define CC_SERVER_HOSTED_TABLES_H_

#include <mutex>
#include <unordered_map>

#include "cc/net/messages.h"

namespace tf_ps {

// A server's tables, and its place in its cluster. Thread-safe.
class HostedTables {
 public:
  void SetPlace(uint32_t index, uint32_t servers);
  uint32_t servers() const { return servers_; }  // 0 while it belongs to no cluster

  void Add(uint64_t id, std::shared_ptr<Table> table);
  void Drop(uint64_t id);
  void AddServingRows(uint64_t id, std::shared_ptr<const RowSource> rows);
  void DropServingRows(uint64_t id);

  // Null if there is none.
  std::shared_ptr<Table> Get(uint64_t id) const;
  // Throws if there is none, or the request is meant for another server.
  std::shared_ptr<Table> Find(const Envelope& envelope) const;
  // The same, but it also finds serving rows.
  std::shared_ptr<const RowSource> FindToPull(const Envelope& envelope) const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Table>> tables_;
  std::unordered_map<uint64_t, std::shared_ptr<const RowSource>> serving_rows_;
  std::atomic<uint32_t> index_{0}, servers_{0};
};

}  // namespace tf_ps

#endif  // CC_SERVER_HOSTED_TABLES_H_
