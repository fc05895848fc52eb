// What the kernel's control groups allow this process, as a container, systemd or Slurm sets it.
// Both versions are read, and the tightest limit from the process's own group upwards counts.
#ifndef CC_BASE_CGROUP_H_
#define CC_BASE_CGROUP_H_

#include <cstdint>
#include <optional>
#include <string>

namespace tf_ps {

// `proc` is the folder with the process's `cgroup` and `mountinfo` files.
std::optional<uint64_t> CgroupMemory(const std::string& proc = "/proc/self");

// The CPU quota, rounded up to whole cores.
std::optional<uint64_t> CgroupCores(const std::string& proc = "/proc/self");

}  // namespace tf_ps

#endif  // CC_BASE_CGROUP_H_
