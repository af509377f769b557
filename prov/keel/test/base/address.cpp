#include "base/address.h"

#include "fabtests/harness/runner.h"

using namespace keel;
using keel::test::thrown_by;

TEST(an_address_survives_its_text) {
  for (const char* text :
       {"fi_keel://5/3/abc/def/4791/127.0.0.1", "fi_keel://5/7/1/ffffffffffffffff/0/::1"})
    CHECK_EQ(Address::from_text(text).text(), text);
  CHECK_HAS(thrown_by([] { Address::from_text("fi_keel://5/3/abc"); }), "is not a keel address");
  CHECK_HAS(thrown_by([] { Address::from_text("fi_keel://1/anything"); }),
            "protocol version mismatch");
}

TEST(a_change_to_any_byte_of_an_address_is_noticed) {
  const Address good = Address::of_new_endpoint();
  CHECK_EQ(Address::from_bytes(good.to_bytes().data()).text(), good.text());
  for (size_t at = 0; at < sizeof(Address::Bytes); ++at) {
    Address::Bytes bytes = good.to_bytes();
    bytes[at] ^= 2;
    CHECK_HAS(thrown_by([&] { Address::from_bytes(bytes.data()); }),
              at == 0   ? "not a keel address"
              : at == 2 ? "has version 7 and this keel has version 5"
                        : "damaged");
  }
}

TEST(the_secret_is_in_an_address_but_not_in_its_log_text) {
  Address address = Address::of_new_endpoint();
  for (const char* ip : {"10.0.0.1", "10.0.1.1"}) address.add_ip(Ip::resolve(ip, true));
  CHECK(Address::from_bytes(address.to_bytes().data()).secret == address.secret);
  CHECK(Address::from_text(address.text_with_secret()).to_bytes() == address.to_bytes());
  const Address logged = Address::from_text(address.text());
  CHECK(!logged.has_secret() && Address::from_bytes(logged.to_bytes().data()).id == address.id);
  CHECK_HAS(thrown_by([&] { Address::from_text(address.text() + "#00112233445566778899"); }),
            "is damaged");
}

TEST(every_name_of_this_node_leads_to_one_service) {
  const auto key = [](const char* host, uint16_t port) {
    return Address::of_service(Ip::resolve(host, true), port).service_key();
  };
  CHECK(key("127.0.0.1", 80) == key("0.0.0.0", 80) && key("::1", 80) == key("127.0.0.2", 80));
  CHECK(key("127.0.0.1", 80) != key("127.0.0.1", 81));
  CHECK_HAS(thrown_by([] { resolve_port("65536"); }), "up to 65535");
}
