#include "cc/client/embedded_transport.h"

#include <chrono>
#include <deque>
#include <thread>

#include "cc/base/meters.h"
#include "cc/base/parallel.h"

namespace tf_ps {
namespace {

constexpr size_t kKeysWorthQueueing = 128, kQueueLength = 4;

struct FinishedPull : PendingPull {
  FinishedPull(uint64_t generation, int64_t draining)
      : generation(generation), draining(draining) {}
  uint64_t Wait() override { return generation; }
  int64_t held() const override { return draining; }
  uint64_t generation;
  int64_t draining;
};

class EmbeddedTransport : public Transport, public std::enable_shared_from_this<EmbeddedTransport> {
 public:
  explicit EmbeddedTransport(std::shared_ptr<Table> table) : table_(std::move(table)) {}

  bool is_embedded() const override { return true; }

  std::unique_ptr<PendingPull> StartPull(const uint64_t* keys, size_t count, PullOptions options,
                                         float* rows) override {
    const int64_t start = Nanoseconds();
    Drain();
    const int64_t draining = Nanoseconds() - start;
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      try {
        return std::make_unique<FinishedPull>(table_->Pull(keys, count, options, rows), draining);
      } catch (const Error& error) {
        if (error.code() != Code::kUnavailable) throw;  // else another thread is loading it
      }
    }
  }

  void Push(std::shared_ptr<const OwnedUpdate> update) override {
    bool later = update->keys.size() >= kKeysWorthQueueing;
    {
      std::lock_guard lock(queue_mutex_);
      queue_.push_back(std::move(update));
      later &= queue_.size() < kQueueLength;
    }
    if (!later || !RunOnHelper([self = shared_from_this()] { self->Drain(); })) Drain();
  }

  void Drain() override {
    std::lock_guard in_order(apply_mutex_);
    // Only what is queued now, or a busy pusher could keep a reader here for ever.
    std::deque<std::shared_ptr<const OwnedUpdate>> updates;
    {
      std::lock_guard lock(queue_mutex_);
      updates.swap(queue_);
    }
    for (const auto& update : updates) {
      try {
        table_->Push(update->view());
      } catch (...) {
        NoteFailedPush(std::current_exception());
      }
    }
  }

 private:
  const std::shared_ptr<Table> table_;
  std::mutex queue_mutex_;
  HelpingMutex apply_mutex_;
  std::deque<std::shared_ptr<const OwnedUpdate>> queue_;
};

class ReadOnlyTransport : public Transport {
 public:
  explicit ReadOnlyTransport(std::shared_ptr<const RowSource> rows) : rows_(std::move(rows)) {}

  bool is_embedded() const override { return true; }
  std::unique_ptr<PendingPull> StartPull(const uint64_t* keys, size_t count, PullOptions options,
                                         float* rows) override {
    return std::make_unique<FinishedPull>(rows_->Pull(keys, count, options, rows), 0);
  }
  void Push(std::shared_ptr<const OwnedUpdate>) override {
    Fail(Code::kFailedPrecondition, "these rows can only be read");
  }
  void Drain() override {}

 private:
  const std::shared_ptr<const RowSource> rows_;
};

}  // namespace

std::shared_ptr<Transport> MakeReadOnlyTransport(std::shared_ptr<const RowSource> rows) {
  return std::make_shared<ReadOnlyTransport>(std::move(rows));
}

std::shared_ptr<Transport> MakeEmbeddedTransport(std::shared_ptr<Table> table) {
  return std::make_shared<EmbeddedTransport>(std::move(table));
}

}  // namespace tf_ps
