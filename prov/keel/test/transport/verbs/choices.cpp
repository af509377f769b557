#include <filesystem>
#include <map>

#include "fabtests/harness/runner.h"
#include "fabtests/harness/sandbox.h"
#include "transport/verbs/handshake.h"
#include "transport/verbs/ports.h"

namespace keel::verbs {

using keel::test::thrown_by;

namespace {

namespace fs = std::filesystem;

Port port_of(const char* device, unsigned number, const char* interface, const char* ip,
             double gigabits) {
  Port port;
  port.device = device;
  port.number = number;
  port.network = port.interface = interface;
  port.ip = Ip::resolve(ip, true);
  port.gigabits = gigabits;
  return port;
}

Settings naming(const char* iface) {
  Settings settings;
  settings.iface = iface;
  return settings;
}

// Two sockets of two NUMA nodes each, with four cores of two threads in each node.
struct MadeUpNode {
  MadeUpNode() {
    constexpr const char* kDistances[] = {"10 12 32 32", "12 10 32 32", "32 32 10 12",
                                          "32 32 12 10"};
    write("node/online", "0-3");
    for (unsigned node = 0; node < 4; ++node) {
      write(format("node/node%u/cpulist", node),
            format("%u-%u,%u-%u", 4 * node, 4 * node + 3, 16 + 4 * node, 19 + 4 * node));
      write(format("node/node%u/distance", node), kDistances[node]);
    }
  }

  void write(const std::string& name, const std::string& text) const {
    const fs::path file = fs::path(root.path) / name;
    fs::create_directories(file.parent_path());
    test::write_file(file, text + "\n");
  }

  Port& add_nic(int node, const char* rate = "200 Gb/sec (4X HDR)") {
    const std::string name = format("mlx5_%zu", ports.size());
    const std::string slot = format("pci/0000:%02zx:00.1", 0xa0 + ports.size());
    write(slot + "/numa_node", std::to_string(node));
    write(slot + "/vendor", "0x15b3");
    write(name + "/ports/1/rate", rate);
    fs::create_directory_symlink("../" + slot, fs::path(root.path) / name / "device");
    fs::create_directory_symlink("../mlx5_core", fs::path(root.path) / slot / "driver");
    Port& port = ports.emplace_back();
    port.device = name;
    read_device(root.path + "/" + name, port.number = 1, port);
    return port;
  }

  std::string choice(const std::vector<unsigned>& cpus, std::optional<size_t> local_rank = {},
                     const char* iface = "") const {
    return choose_port(ports, naming(iface), {},
                       Placement::of(root.path + "/node", cpus, local_rank))
        .device;
  }

  test::TemporaryDirectory root;
  std::vector<Port> ports;
};

}  // namespace

TEST(sysfs_gives_a_nics_pci_address_speed_and_place) {
  MadeUpNode node;
  const Port port = node.add_nic(2);
  CHECK(port.pci.has_value() && port.numa_node == 2 && port.gigabits == 200);
  CHECK_EQ(port.pci.value_or(PciAddress()).text() + " " + port.vendor_id + " " + port.driver,
           "0000:a0:00.1 0x15b3 mlx5_core");
  CHECK(!node.add_nic(-1).numa_node);
}

TEST(a_rank_takes_the_nic_nearest_its_cores) {
  MadeUpNode node;
  for (const int place : {-1, 0, 3}) node.add_nic(place);
  CHECK_EQ(node.choice({1, 17}), "mlx5_1");
  // Its NUMA node has none, but its socket does.
  CHECK_EQ(node.choice({5}), "mlx5_1");
  CHECK_EQ(node.choice({24}), "mlx5_2");
  CHECK_EQ(node.choice({3, 12, 13}), "mlx5_2");
}

TEST(a_near_nic_on_another_network_is_taken_only_if_it_is_listed) {
  MadeUpNode node;
  node.add_nic(0, "25 Gb/sec (1X EDR)").network = "management";
  node.add_nic(3).network = "first rail";
  node.add_nic(1).network = "second rail";
  CHECK_EQ(node.choice({0}), "mlx5_1");
  CHECK_EQ(node.choice({0}, {}, "mlx5_1, mlx5_2"), "mlx5_2");
}

TEST(equal_nics_are_shared_out_however_ranks_are_laid_out) {
  MadeUpNode node;
  for (const int place : {0, 0, 2, 2}) node.add_nic(place);
  using Layout = std::string (*)(const MadeUpNode&, unsigned rank);
  for (const Layout layout : std::initializer_list<Layout>{
           // A core each, by number or with no launcher; sockets in turn; and unbound.
           [](const MadeUpNode&on, unsigned rank) {
             return on.choice({rank, 16 + rank}, rank);
           },
           [](const MadeUpNode&on, unsigned rank) {
             return on.choice({rank, 16 + rank});
           },
           [](const MadeUpNode&on, unsigned rank) {
             return on.choice({rank % 2 * 8, rank % 2 * 8 + 4}, rank);
           },
           [](const MadeUpNode&on, unsigned rank) {
             return on.choice({0, 4, 8, 12}, rank);
           }}) {
    std::map<std::string, int> ranks;
    for (unsigned rank = 0; rank < 16; ++rank) ++ranks[layout(node, rank)];
    for (const Port& port : node.ports) CHECK_EQ(ranks[port.device], 4);
  }
}

TEST(ranks_stripe_over_ports_that_no_other_has_and_take_the_nearest_first) {
  MadeUpNode node;
  for (const int place : {0, 0, 2, 2}) node.add_nic(place).interface = "ib";
  node.add_nic(0, "10 Gb/sec (1X QDR)").interface = "management";
  const auto ports_of = [&](const std::vector<unsigned>& cpus, size_t rank, size_t ranks,
                            size_t most = 8) {
    Placement placement = Placement::of(node.root.path + "/node", cpus, rank);
    placement.ranks = ranks;
    Settings settings;
    settings.max_rails = most;
    const Port own = choose_port(node.ports, settings, {}, placement);
    std::string digits(1, own.device.back());
    for (const Port& port : choose_rails(node.ports, settings, own, placement))
      digits += port.device.back();
    return digits;
  };
  CHECK_EQ(ports_of({8}, 0, 1), "2301");
  CHECK_EQ(ports_of({8}, 0, 1, 2) + " " + ports_of({8}, 0, 1, 1), "23 2");
  CHECK_EQ(ports_of({0}, 0, 2) + " " + ports_of({8}, 1, 2), "01 32");
  CHECK_EQ(ports_of({0, 8}, 0, 2) + " " + ports_of({0, 8}, 1, 2), "02 13");
  CHECK_EQ(ports_of({0}, 0, 3), "0");
}

TEST(the_fastest_usable_port_is_chosen_unless_one_is_named) {
  std::vector<Port> ports{
      port_of("mlx5_0", 1, "eth0", "127.0.0.1", 25), port_of("mlx5_1", 1, "", "0.0.0.0", 400),
      port_of("mlx5_2", 1, "ib0", "127.0.0.2", 200), port_of("mlx5_2", 2, "ib1", "127.0.0.3", 200)};
  ports[1].problem = "the port is not active";
  const Ip slow_ip = ports[0].ip;
  CHECK_EQ(choose_port(ports, naming(""), {}).interface, "ib0");
  CHECK_EQ(choose_port(ports, naming(""), slow_ip).interface, "eth0");
  for (const char* name : {"mlx5_2:2", "ib1", "127.0.0.3"})
    CHECK_EQ(choose_port(ports, naming(name), slow_ip).interface, "ib1");
  CHECK_HAS(thrown_by([&] { choose_port(ports, naming("mlx5_1"), {}); }),
            "mlx5_1:1: the port is not active");
  CHECK_EQ(thrown_by([] { choose_port({}, naming(""), {}); }), "no RDMA device was found");
}

TEST(soft_roce_is_used_only_if_it_is_asked_for) {
  std::vector<Port> ports{port_of("rxe0", 1, "eth0", "127.0.0.1", 10)};
  ports[0].is_soft_roce = true;
  for (const char* name : {"", "eth0", "127.0.0.1"})
    CHECK_HAS(thrown_by([&] { choose_port(ports, naming(name), {}); }),
              "soft RoCE is used only if asked for, as by FI_KEEL_IFACE=rxe0");
  for (const char* name : {"rxe0", "rxe0:1"})
    CHECK_EQ(choose_port(ports, naming(name), {}).device, "rxe0");
  Settings listed;
  listed.names_verbs = true;
  CHECK_EQ(choose_port(ports, listed, {}).device, "rxe0");
}

TEST(a_verbs_hello_of_another_version_is_refused_by_name) {
  Hello hello;
  hello.from = 1;
  hello.packet_limit = kSmallestPacketLimit;
  hello.credits = kLeastWindow;
  CHECK_EQ(Hello::parse(&hello, sizeof hello).from, 1);
  CHECK_HAS(thrown_by([&] { Hello::parse(&hello, 20); }), "malformed");
  ++hello.version;
  CHECK_HAS(thrown_by([&] { Hello::parse(&hello, 3); }),
            "the peer has version 6 and this keel has version 5");
}

}  // namespace keel::verbs
