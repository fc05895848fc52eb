#include "cc/base/cgroup.h"

#include <fstream>
#include <sstream>
#include <vector>

namespace tf_ps {
namespace {

bool Lists(const std::string& list, const std::string& name) {
  return ("," + list + ",").find("," + name + ",") != std::string::npos;
}

// The process's group for `controller`, which is empty for version 2. Lines are ID:NAMES:PATH.
std::optional<std::string> GroupOf(const std::string& proc, const std::string& controller) {
  std::ifstream file(proc + "/cgroup");
  for (std::string id, names, path;
       std::getline(file, id, ':') && std::getline(file, names, ':') && std::getline(file, path);) {
    if (Lists(names, controller)) return path;
  }
  return std::nullopt;
}

// The folders of the process's group and of those above it, as far as they are mounted.
std::vector<std::string> FoldersOf(const std::string& proc, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream mounts(proc + "/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string skipped, root, mount_point, type, options;
    fields >> skipped >> skipped >> skipped >> root >> mount_point;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (type != "cgroup2" && !(type == "cgroup" && Lists(options, controller))) continue;
    const std::optional<std::string> group = GroupOf(proc, type == "cgroup" ? controller : "");
    if (root == "/") root.clear();
    // A container's mount starts at its own group, which `cgroup` may name as the host does.
    if (!group || (*group + "/").rfind(root + "/", 0) != 0) continue;
    for (std::string path = group->substr(root.size());; path.erase(path.rfind('/'))) {
      folders.push_back(mount_point + path);
      if (path.empty()) break;
    }
  }
  return folders;
}

// The numbers that a file starts with. No limit is written "max" or -1.
std::vector<uint64_t> Numbers(const std::string& path) {
  std::vector<uint64_t> numbers;
  std::ifstream file(path);
  for (int64_t number; file >> number && number > 0;) numbers.push_back(number);
  return numbers;
}

void Tighten(std::optional<uint64_t>& limit, uint64_t value) {
  if (!limit || value < *limit) limit = value;
}

}  // namespace

std::optional<uint64_t> CgroupMemory(const std::string& proc) {
  std::optional<uint64_t> limit;
  for (const std::string& folder : FoldersOf(proc, "memory")) {
    for (const char* name : {"/memory.max", "/memory.high", "/memory.limit_in_bytes"}) {
      for (const uint64_t bytes : Numbers(folder + name)) Tighten(limit, bytes);
    }
  }
  return limit;
}

std::optional<uint64_t> CgroupCores(const std::string& proc) {
  std::optional<uint64_t> limit;
  for (const std::string& folder : FoldersOf(proc, "cpu")) {
    std::vector<uint64_t> share;  // a quota, and its period
    for (const char* name : {"/cpu.max", "/cpu.cfs_quota_us", "/cpu.cfs_period_us"}) {
      for (const uint64_t number : Numbers(folder + name)) share.push_back(number);
    }
    if (share.size() == 2) Tighten(limit, (share[0] + share[1] - 1) / share[1]);
  }
  return limit;
}

}  // namespace tf_ps
