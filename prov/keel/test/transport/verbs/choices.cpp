#include "fabtests/harness/runner.h"
#include "transport/verbs/handshake.h"
#include "transport/verbs/ports.h"

using namespace keel;
using namespace keel::verbs;
using keel::test::thrown_by;

TEST(the_fastest_usable_port_is_chosen_unless_one_is_named) {
  const Ip slow_ip = Ip::resolve("127.0.0.1", true);
  const std::vector<Port> ports{
      {"mlx5_0", 1, "eth0", slow_ip, "", "", 25, ""},
      {"mlx5_1", 1, "", {}, "", "", 400, "the port is not active"},
      {"mlx5_2", 1, "ib0", Ip::resolve("127.0.0.2", true), "", "", 200, ""},
      {"mlx5_2", 2, "ib1", Ip::resolve("127.0.0.3", true), "", "", 200, ""}};
  CHECK_EQ(choose_port(ports, "", {}).interface, "ib0");
  CHECK_EQ(choose_port(ports, "", slow_ip).interface, "eth0");
  for (const char* name : {"mlx5_2:2", "ib1", "127.0.0.3"})
    CHECK_EQ(choose_port(ports, name, slow_ip).interface, "ib1");
  CHECK_HAS(thrown_by([&] { choose_port(ports, "mlx5_1", {}); }),
            "mlx5_1:1: the port is not active");
  CHECK_EQ(thrown_by([] { choose_port({}, "", {}); }), "no RDMA device was found");
}

TEST(a_verbs_hello_of_another_version_is_refused_by_name) {
  Hello hello;
  hello.from = 1;
  hello.packet_limit = kSmallestPacketLimit;
  CHECK_EQ(Hello::parse(&hello, sizeof hello).from, 1);
  CHECK_HAS(thrown_by([&] { Hello::parse(&hello, 20); }), "malformed");
  ++hello.version;
  CHECK_HAS(thrown_by([&] { Hello::parse(&hello, 3); }),
            "the peer has version 4 and this keel has version 3");
}
