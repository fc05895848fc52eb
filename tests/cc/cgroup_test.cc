#include "cc/base/cgroup.h"

#include <doctest/doctest.h>
#include <stdlib.h>

#include <filesystem>
#include <fstream>

namespace tf_ps {
namespace {

class Folder {
 public:
  Folder() : path_((std::filesystem::temp_directory_path() / "tf_ps-XXXXXX").string()) {
    REQUIRE(mkdtemp(path_.data()));
  }
  ~Folder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }
  void Write(const std::string& name, const std::string& text) const {
    const std::filesystem::path file = path_ + "/" + name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << text << "\n";
  }

 private:
  std::string path_;
};

TEST_CASE("in cgroup version 2, the tightest limit from the process's own group upwards counts") {
  const Folder proc;
  proc.Write("cgroup", "0::/jobs/job7/step0");
  proc.Write("mountinfo", "1 0 8:1 / / rw - ext4 /dev/sda rw\n30 1 0:26 / " + proc.path() +
                              "/v2 rw shared:4 - cgroup2 cgroup2 rw");
  proc.Write("v2/jobs/job7/step0/memory.max", "max");
  proc.Write("v2/jobs/job7/step0/cpu.max", "max 100000");
  proc.Write("v2/jobs/job8/memory.max", "1");
  CHECK(!CgroupMemory(proc.path()));
  CHECK(!CgroupCores(proc.path()));

  proc.Write("v2/jobs/memory.max", "8000000000");
  proc.Write("v2/jobs/job7/memory.max", "5000000000");
  proc.Write("v2/jobs/job7/cpu.max", "250000 100000");
  CHECK(CgroupMemory(proc.path()).value() == 5000000000);
  CHECK(CgroupCores(proc.path()).value() == 3);
}

TEST_CASE("in cgroup version 1, a container's mounts start at its own groups") {
  const Folder proc;
  proc.Write("cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/pods/a/task\n3:memory:/pods/a\n0::/");
  proc.Write("mountinfo", "31 1 0:27 /pods/a " + proc.path() +
                              "/cpu rw - cgroup cgroup rw,cpu,cpuacct\n" + "32 1 0:28 /pods/a " +
                              proc.path() + "/memory rw - cgroup cgroup rw,memory");
  proc.Write("memory/memory.limit_in_bytes", "268435456");
  proc.Write("cpu/cpu.cfs_quota_us", "-1");
  proc.Write("cpu/cpu.cfs_period_us", "100000");
  proc.Write("cpu/task/cpu.cfs_quota_us", "50000");
  proc.Write("cpu/task/cpu.cfs_period_us", "100000");
  CHECK(CgroupMemory(proc.path()).value() == 268435456);
  CHECK(CgroupCores(proc.path()).value() == 1);
}

}  // namespace
}  // namespace tf_ps
