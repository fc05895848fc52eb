#include "cc/replication/backups.h"

#include <doctest/doctest.h>
#include <sys/socket.h>

#include <future>

namespace tf_ps {
namespace {

TEST_CASE("a snapshot waits for a backup that reads nothing, until it reads or has gone") {
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
  const Descriptor far_end(ends[1]);
  Backups backups(std::make_shared<LogTail>(), 0, {});
  backups.BeginCopy("b", std::make_unique<Stream>(Descriptor(ends[0]), nullptr), "hello");
  const std::string rows(8 << 20, 'r');  // more than a socket holds
  auto send = [&] { backups.SendSnapshot("b", 0, {rows}); };
  send();
  std::future<void> second = std::async(std::launch::async, send);
  auto waits = [&](int milliseconds) {
    return second.wait_for(std::chrono::milliseconds(milliseconds)) == std::future_status::timeout;
  };
  CHECK(waits(50));
  CHECK(backups.HasLease());  // so the wait holds no lock that a change needs

  SUBCASE("it reads") {
    for (std::string read(1 << 20, 0); waits(0);) recv(far_end, read.data(), read.size(), 0);
    CHECK_NOTHROW(second.get());
  }
  SUBCASE("it dies") {  // the wait can end just before the loop reports that
    shutdown(far_end, SHUT_RDWR);
    auto send_on = [&] {
      for (second.get();;) send();
    };
    CHECK_THROWS_WITH(send_on(), "the stream to it has ended");
  }
  SUBCASE("it is given up") {
    SUBCASE("by name") { backups.Remove("b"); }
    SUBCASE("with the term") { backups.End(0); }
    CHECK_THROWS_WITH(second.get(), "the stream to it has ended");
  }
}

}  // namespace
}  // namespace tf_ps
