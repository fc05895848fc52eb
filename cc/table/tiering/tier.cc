#include "cc/table/tiering/tier.h"

#include "cc/base/error.h"

namespace tf_ps {

void Tier::Configure(const Tiering& tiering) {
  std::lock_guard lock(mutex_);
  // The rows that are still on disk are rewritten where they are.
  const bool keeps_place = is_on_ && tiering.memory_bytes == Tiering::kOff;
  if (!keeps_place) tiering_ = tiering;
  memory_bytes_ = tiering.memory_bytes;
}

std::shared_ptr<ExtentFile> Tier::FileToWrite() {
  std::lock_guard lock(mutex_);
  if (is_frozen_) Fail(Code::kUnavailable, "this server is stopping");
  if (files_.empty() || files_.back()->directory() != tiering_.directory) {
    files_.push_back(ExtentFile::Create(tiering_.directory, tiering_.is_durable));
  }
  return files_.back();
}

std::shared_ptr<ExtentFile> Tier::FileNamed(uint64_t id) {
  std::lock_guard lock(mutex_);
  for (const auto& file : files_) {
    if (file->id() == id) return file;
  }
  return files_.emplace_back(ExtentFile::Open(tiering_.directory, id));
}

std::vector<std::shared_ptr<ExtentFile>> Tier::files() const {
  std::lock_guard lock(mutex_);
  return files_;
}

void Tier::Freeze() {
  std::lock_guard lock(mutex_);
  is_frozen_ = true;
  for (const auto& file : files_) file->Freeze();
}

std::string Tier::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

void Tier::set_failure(std::string failure) {
  std::lock_guard lock(mutex_);
  failure_ = std::move(failure);
}

}  // namespace tf_ps
