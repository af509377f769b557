// Look keys, the form of a status, and MPIs' tags.
#include "fabtests/harness/runner.h"
#include "inspect/status.h"
#include "transport/tcp/handshake.h"

namespace keel::inspect {
namespace {

Refusal answer_to(const Contact& contact, const Address& endpoint, const AuthKey& auth_key = {}) {
  Question question;
  question.sign(contact);
  Digest key{};
  return question.check(endpoint, auth_key, key);
}

}  // namespace

TEST(a_look_key_comes_from_the_secret_or_a_ticket_and_the_auth_key) {
  const Address self = Address::of_new_endpoint();
  Address peer = Address::of_new_endpoint();
  Address by_ticket = peer;
  by_ticket.secret = peer.ticket_for(self.id);
  for (const Address& known : {peer, by_ticket})
    CHECK_EQ(answer_to(Contact::of(known, self, {}), peer), Refusal::none);
  const Contact contact = Contact::of(peer, self, {});
  CHECK_EQ(answer_to(contact, self), Refusal::wrong_endpoint);
  CHECK_EQ(answer_to(contact, peer, {{1, 2}}), Refusal::wrong_key);
  CHECK_EQ(answer_to(Contact::of(peer.without_secret(), self, {}), peer), Refusal::wrong_key);
  // A server's clients have its address.
  peer.flags |= Address::kNamed;
  CHECK_EQ(answer_to(contact, peer), Refusal::wrong_key);
  CHECK_EQ(Contact::of(peer, self, {}).issuer, 0);
}

TEST(no_part_of_a_contact_lets_its_holder_connect) {
  const Address self = Address::of_new_endpoint();
  const Address peer = Address::of_new_endpoint();
  const Contact contact = Contact::of(peer, self, {});
  const auto verdict_for = [&](const uint8_t* secret) {
    Address known = peer;
    std::copy_n(secret, known.secret.size(), known.secret.begin());
    const AuthKey none;
    return tcp::Handshake(peer, none)
        .on_greeting(tcp::Handshake(self, none, known).next_greeting());
  };
  CHECK_EQ(verdict_for(peer.ticket_for(self.id).data()), Refusal::none);
  const auto bytes = std::bit_cast<std::array<uint8_t, sizeof contact>>(contact);
  for (size_t start = 0; start + sizeof(Address::Secret) <= bytes.size(); ++start)
    CHECK(is_final(verdict_for(&bytes[start])));
}

TEST(a_sealed_answer_opens_only_for_its_own_question_and_key) {
  const Contact contact = Contact::of(Address::of_new_endpoint(), Address::of_new_endpoint(), {});
  Question question;
  Question later;
  question.sign(contact);
  later.sign(contact);
  const std::string sealed = seal_answer("confidential", question, contact.key);
  CHECK_EQ(open_answer(sealed, question, contact.key), "confidential");
  CHECK(sealed.find("confidential") == std::string::npos);
  CHECK_HAS(test::thrown_by([&] { open_answer(sealed, later, contact.key); }), "damaged");
  CHECK_HAS(test::thrown_by([&] { open_answer(sealed, question, {}); }), "damaged");
  for (size_t size = 0; size < sealed.size(); ++size)
    CHECK_HAS(test::thrown_by([&] { open_answer(sealed.substr(0, size), question, contact.key); }),
              "cut short");
}

TEST(a_damaged_status_is_refused_or_has_printable_names) {
  Status status{{}, {{}}, {{}, {}}, {{}}, {{}}};
  const std::string bytes = status.encode();
  CHECK_EQ(Status::decode(bytes)->encode(), bytes);
  for (size_t size = 0; size < bytes.size(); ++size) CHECK(!Status::decode(bytes.substr(0, size)));
  for (HostName* name : {&status.summary.host, &status.peers[1].host, &status.routes[0].host})
    name->fill('\033');
  const std::optional<Status> read = Status::decode(status.encode());
  for (const HostName& name : {read->summary.host, read->peers[1].host, read->routes[0].host})
    CHECK_EQ(std::string(name.data()), std::string(63, '?'));
  status.routes[0].path = 7;
  CHECK(!Status::decode(status.encode()));
}

// These bits are what each MPI was seen to post or send.
TEST(each_mpis_tags_are_decoded) {
  constexpr uint64_t kMpichMask = 0xc0000000000000;
  const struct {
    Mpi mpi;
    uint64_t tag;
    uint64_t ignore;
    const char* text;
  } cases[] = {
      {Mpi::open_mpi, 0x2a, 0x100000000, "tag 42 on MPI_COMM_WORLD"},
      {Mpi::open_mpi, 0xc00000007, 0, "tag 7 on communicator 3"},
      {Mpi::open_mpi, 0, 0x17fffffff, "any tag on MPI_COMM_WORLD"},
      {Mpi::open_mpi, 0x10fffffff0, 0x100000000, "MPI_Barrier on communicator 4"},
      {Mpi::open_mpi, 0x200000005, 0,
       "the answer to a synchronous send with tag 5 on MPI_COMM_WORLD"},
      {Mpi::mpich, 0x280000001, kMpichMask, "MPI_Barrier on MPI_COMM_WORLD"},
      {Mpi::mpich, 0x40000000000005, 0, "tag 5 on MPI_COMM_WORLD"},
      {Mpi::intel_mpi, 0x2000000002a, 0x6000000000000000, "tag 42 on MPI_COMM_WORLD"},
      {Mpi::intel_mpi, 0x1000050000e, 0x6000000000000000, "a collective on MPI_COMM_WORLD"},
      // Another layout, and no MPI.
      {Mpi::open_mpi, 0x2a, 0xffffd00000000, "tag 0x2a and ignores 0xffffd00000000"},
      {Mpi::unknown, 0x2a, 0, "tag 0x2a"}};
  for (const auto& each : cases) CHECK_EQ(tag_text(each.mpi, each.tag, each.ignore), each.text);
  CHECK_EQ(find_miss(Mpi::open_mpi, 0xc00000007, 7, 0x100000000, true), Miss::communicator);
  CHECK_EQ(find_miss(Mpi::open_mpi, 8, 7, 0x100000000, true), Miss::tag);
  CHECK_EQ(find_miss(Mpi::open_mpi, 0xfffffff4, 7, 0x100000000, true), Miss::far);
  CHECK_EQ(find_miss(Mpi::intel_mpi, 0x20000000007, 7, 0x6000000000000000, false), Miss::source);
}

}  // namespace keel::inspect
