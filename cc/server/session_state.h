#ifndef CC_SERVER_SESSION_STATE_H_
#define CC_SERVER_SESSION_STATE_H_

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tf_ps {

// What a server must remember of its clients across a restart. It changes only by the journal's
// entries, so a replay brings it back exactly. It is not thread-safe.
class SessionState {
 public:
  // `payload` is the entry's first.
  void Note(std::string_view entry, std::string_view payload, uint64_t position);

  // Its fields of a State, of protos/journal.proto; and back.
  std::string Save() const;
  void Restore(std::string_view state, const std::vector<std::string_view>& pieces);

  std::vector<std::string_view> sessions() const;  // as Sessions::Record gave them
  std::vector<std::string_view> pieces() const;    // of synchronous steps that are not whole yet

  // The process that wrote the last entry.
  uint64_t run() const { return runs_.empty() ? 0 : runs_.back().first; }
  // Whether that run's changes up to `position` are here, or are too old to tell.
  bool Has(uint64_t run, uint64_t position) const;

 private:
  template <class T>
  struct Dated {
    T value;
    uint64_t date;
  };

  void NoteSession(std::string_view record);
  void NotePiece(std::string_view message);

  uint64_t clock_ = 0;
  std::unordered_map<uint64_t, Dated<std::string>> sessions_;
  // By table and group, and then by rank.
  std::map<std::pair<uint64_t, uint64_t>, Dated<std::map<uint32_t, std::vector<std::string>>>>
      steps_;
  std::vector<std::pair<uint64_t, uint64_t>> runs_;  // each with its last position
};

}  // namespace tf_ps

#endif  // CC_SERVER_SESSION_STATE_H_
