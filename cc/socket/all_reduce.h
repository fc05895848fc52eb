// Adds up an array from each of a job's workers, by recursive halving and doubling (Rabenseifner).
//
// That sends the bytes of a ring in 2 log N messages, where a ring takes 2 N. Workers beyond the
// last power of two hand their arrays to a partner.
#ifndef CC_SOCKET_ALL_REDUCE_H_
#define CC_SOCKET_ALL_REDUCE_H_

#include <map>

#include "cc/socket/pipe.h"

namespace tf_ps {

// Thread-safe.
class AllReduce {
 public:
  using Pipes = std::map<size_t, std::shared_ptr<Pipe>>;  // by the other end's rank

  static std::vector<size_t> PartnersOf(size_t rank, size_t size);

  // `pipes` has one for each partner.
  AllReduce(size_t rank, size_t size, Pipes pipes);

  // All workers make the same calls in the same order, one at a time, and get the same bits. When
  // it returns the process may end, since the others' sums need nothing more of it. After a failure
  // it is closed, so that the others fail too. `T` is float, double or int64_t.
  template <class T>
  void Sum(T* values, size_t count);

  // A Sum that waits then throws.
  void Close();

 private:
  template <class T>
  class Round;

  const size_t rank_, size_;
  const Pipes pipes_;
  std::mutex summing_;
};

// For the op. TensorFlow, too, allows a process one group of workers.
void SetAllReduce(std::shared_ptr<AllReduce> all_reduce);
std::shared_ptr<AllReduce> TheAllReduce();

}  // namespace tf_ps

#endif  // CC_SOCKET_ALL_REDUCE_H_
