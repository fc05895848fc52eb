#include "cc/socket/all_reduce.h"

#include <algorithm>
#include <cstring>

namespace tf_ps {
namespace {

size_t PowerOfTwoWithin(size_t size) { return size_t{1} << (63 - __builtin_clzll(size)); }

// It leads each message, so that workers which are out of step add nothing up.
struct Subject {
  uint64_t count;
  uint32_t value_bytes, is_integer;
};

// Never destroyed: TensorFlow's threads may outlive main().
auto& the_all_reduce = *new std::shared_ptr<AllReduce>;

}  // namespace

template <class T>
class AllReduce::Round {
 public:
  Round(const AllReduce& owner, size_t count)
      : owner_(owner), subject_{count, sizeof(T), std::is_integral_v<T>} {}

  void Run(T* values) const {
    const Part all{values, subject_.count};
    const size_t rank = owner_.rank_, partner = rank ^ inner_;
    if (rank >= inner_) {
      Send(partner, all);
      return Take(partner, all);
    }
    if (partner < owner_.size_) Add(partner, all);
    Halve(all, 1);
    if (partner < owner_.size_) Send(partner, all);
  }

 private:
  struct Part {
    T* values;
    size_t count;
  };

  // Sums `part` over the ranks that differ from this one only in `bit` and those above.
  void Halve(Part part, size_t bit) const {
    if (bit == inner_) return;
    const size_t partner = owner_.rank_ ^ bit, half = part.count / 2;
    Part kept{part.values, half}, given{part.values + half, part.count - half};
    if (owner_.rank_ & bit) std::swap(kept, given);
    Send(partner, given);
    Add(partner, kept);
    Halve(kept, 2 * bit);
    Send(partner, kept);
    Take(partner, given);
  }

  void Send(size_t to, Part part) const {
    Buffer<char> message(sizeof subject_ + part.count * sizeof(T));
    std::memcpy(message.data(), &subject_, sizeof subject_);
    std::copy_n(part.values, part.count, ValuesIn(message));
    owner_.pipes_.at(to)->Send(std::move(message));
  }

  void Add(size_t from, Part part) const {
    Buffer<char> message = Receive(from, part.count);
    const T* theirs = ValuesIn(message);
    for (size_t i = 0; i < part.count; ++i) part.values[i] += theirs[i];
  }

  void Take(size_t from, Part part) const {
    Buffer<char> message = Receive(from, part.count);
    std::copy_n(ValuesIn(message), part.count, part.values);
  }

  Buffer<char> Receive(size_t from, size_t count) const {
    std::optional<Buffer<char>> message = owner_.pipes_.at(from)->Receive();
    if (!message) Fail(Code::kAborted, "the all-reduce has lost its connection to worker ", from);
    Require(message->size() == sizeof subject_ + count * sizeof(T) &&
                std::memcmp(message->data(), &subject_, sizeof subject_) == 0,
            "this worker adds up ", subject_.count, " values, and worker ", from,
            " adds up something else. Synchronous workers must have the same model, and make the "
            "same calls in the same order");
    return std::move(*message);
  }

  static T* ValuesIn(Buffer<char>& message) {
    return reinterpret_cast<T*>(message.data() + sizeof(Subject));
  }

  const AllReduce& owner_;
  const Subject subject_;
  const size_t inner_ = PowerOfTwoWithin(owner_.size_);  // the ranks below it take part in Halve
};

std::vector<size_t> AllReduce::PartnersOf(size_t rank, size_t size) {
  Require(rank < size, "there is no rank ", rank, " among ", size, " workers");
  const size_t inner = PowerOfTwoWithin(size);
  std::vector<size_t> partners;
  for (size_t bit = rank < inner ? 1 : inner; bit <= inner; bit *= 2) {
    if ((rank ^ bit) < size) partners.push_back(rank ^ bit);
  }
  return partners;
}

AllReduce::AllReduce(size_t rank, size_t size, Pipes pipes)
    : rank_(rank), size_(size), pipes_(std::move(pipes)) {
  for (const size_t partner : PartnersOf(rank, size)) {
    Require(pipes_.count(partner), "there is no pipe to worker ", partner);
  }
}

template <class T>
void AllReduce::Sum(T* values, size_t count) {
  const std::unique_lock alone(summing_, std::try_to_lock);
  try {
    Require(alone.owns_lock(),
            "two threads of this worker add up at once, so the workers could mix up their sums. "
            "Under a synchronous strategy, call fit, evaluate and predict from one thread");
    Round<T>(*this, count).Run(values);
    for (const auto& [partner, pipe] : pipes_) pipe->AwaitSent();
  } catch (const std::exception&) {
    Close();
    throw;
  }
}
template void AllReduce::Sum(float*, size_t);
template void AllReduce::Sum(double*, size_t);
template void AllReduce::Sum(int64_t*, size_t);

void AllReduce::Close() {
  for (const auto& [partner, pipe] : pipes_) pipe->Close(0);
}

void SetAllReduce(std::shared_ptr<AllReduce> all_reduce) {
  std::atomic_store(&the_all_reduce, std::move(all_reduce));
}

std::shared_ptr<AllReduce> TheAllReduce() { return std::atomic_load(&the_all_reduce); }

}  // namespace tf_ps
