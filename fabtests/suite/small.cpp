// The short ways that small messages and idle polls take, and where each must give way.
#include <algorithm>

#include "fabtests/suite/suite.h"

using namespace keel::test;

namespace {

using Entries = std::vector<fi_cq_tagged_entry>;

// Two endpoints in one thread, so that nothing moves unless the test polls.
struct Neighbours {
  explicit Neighbours(const Options& options = {}) : receiver(options) {
    Request arrival;
    Request departure;
    const fi_msg_tagged call{nullptr, nullptr, 0, from, 0, 0, &arrival, 0};
    check(fi_trecvmsg(receiver.get(), &call, FI_COMPLETION), "fi_trecvmsg");
    sender.send(to, nullptr, 0, 0, departure);
    for (Patience patience("a link"); !arrival.done || !departure.done; patience.spend()) {
      sender.poll();
      receiver.poll();
    }
  }

  // Reads that many successes, `batch` at a time.
  Entries read(size_t count, size_t batch) const {
    Entries all;
    for (Patience patience("completions"); all.size() < count; patience.spend()) {
      Entries some(batch + 1);
      const ssize_t result = fi_cq_read(receiver.queue(), some.data(), batch);
      if (result == -FI_EAGAIN) continue;
      CHECK(result > 0 && static_cast<size_t>(result) <= batch && some[result].flags == 0);
      all.insert(all.end(), some.begin(), some.begin() + result);
    }
    CHECK_EQ(all.size(), count);
    return all;
  }
  fi_cq_err_entry read_error() const {
    fi_cq_tagged_entry entry{};
    ssize_t result = -FI_EAGAIN;
    for (Patience patience("an error"); result == -FI_EAGAIN; patience.spend())
      result = fi_cq_read(receiver.queue(), &entry, 1);
    CHECK_EQ(result, -FI_EAVAIL);
    fi_cq_err_entry error{};
    CHECK_EQ(fi_cq_readerr(receiver.queue(), &error, 0), 1);
    return error;
  }

  Endpoint sender;
  Endpoint receiver;
  const fi_addr_t to = sender.insert(receiver.name());
  const fi_addr_t from = receiver.insert(sender.name());
};

// Long enough to count as a tight loop, and to end at each point of its cycle in turn.
void spin(const Endpoint& endpoint, size_t extra_polls) {
  fi_cq_tagged_entry entry{};
  for (size_t i = 0; i < 256 + extra_polls; ++i)
    CHECK_EQ(fi_cq_read(endpoint.queue(), &entry, 1), -FI_EAGAIN);
}

}  // namespace

TEST_IN(kShm, a_run_of_small_messages_gives_each_its_own_bytes_and_completion) {
  run(1, [](Rank&) {
    constexpr size_t kSizes = 41;
    Neighbours pair;
    for (const size_t batch : {1, 3, 100}) {
      std::vector<Bytes> buffers(kSizes, Bytes(64, 0));
      const uint64_t bytes_before = pair.receiver.counter("shm_eager_bytes");
      const uint64_t messages_before = pair.receiver.counter("messages_received");
      for (size_t size = 0; size < kSizes; ++size) {
        check(fi_trecv(pair.receiver.get(), &buffers[size][8], 48, nullptr,
                       size % 3 != 0 ? pair.from : FI_ADDR_UNSPEC, 0, ~0ULL, &buffers[size]),
              "fi_trecv");
        const Bytes message(size, 1 + size);
        check(size % 2 != 0
                  ? fi_tinjectdata(pair.sender.get(), message.data(), size, 7 * size, pair.to, size)
                  : fi_tinject(pair.sender.get(), message.data(), size, pair.to, size),
              "inject");
      }
      const Entries entries = pair.read(kSizes, batch);
      for (size_t size = 0; size < kSizes; ++size) {
        Bytes expected(64, 0);
        std::ranges::copy(Bytes(size, 1 + size), &expected[8]);
        const fi_cq_tagged_entry& entry = entries[size];
        CHECK(buffers[size] == expected && entry.op_context == &buffers[size]);
        CHECK(entry.len == size && entry.tag == size && entry.buf == &buffers[size][8]);
        CHECK_EQ(entry.flags, FI_RECV | FI_TAGGED | (size % 2 != 0 ? FI_REMOTE_CQ_DATA : 0));
        CHECK(size % 2 == 0 || entry.data == 7 * size);
      }
      CHECK_EQ(pair.receiver.counter("messages_received") - messages_before, kSizes);
      CHECK_EQ(pair.receiver.counter("shm_eager_bytes") - bytes_before, kSizes * (kSizes - 1) / 2);
    }
  });
}

TEST_IN(kShm, no_success_in_a_run_passes_an_error) {
  run(1, [](Rank&) {
    Neighbours pair;
    for (size_t truncated = 0; truncated < 5; ++truncated) {
      uint64_t words[5] = {};
      for (uint64_t i = 0; i < 5; ++i) {
        check(fi_trecv(pair.receiver.get(), &words[i], i == truncated ? 4 : 8, nullptr, pair.from,
                       i, 0, &words[i]),
              "fi_trecv");
        const uint64_t word = ~i;
        pair.sender.inject(pair.to, &word, 8, i);
      }
      Entries entries = pair.read(truncated, 100);
      const fi_cq_err_entry error = pair.read_error();
      CHECK(error.err == FI_ETRUNC && error.op_context == &words[truncated] && error.olen == 4);
      std::ranges::copy(pair.read(4 - truncated, 100), std::back_inserter(entries));
      for (size_t i = 0; i < 4; ++i) CHECK_EQ(entries[i].tag, i < truncated ? i : i + 1);
      for (uint64_t i = 0; i < 5; ++i) CHECK_EQ(words[i], i == truncated ? ~i & UINT32_MAX : ~i);
    }
  });
}

TEST_IN(kShm, a_run_serves_receives_that_are_silent_in_pieces_or_out_of_order) {
  run(1, [](Rank&) {
    Options options;
    options.queue_flags = FI_SELECTIVE_COMPLETION;
    Neighbours pair(options);
    uint32_t halves[6][3] = {};
    for (uint64_t tag = 0; tag < 6; ++tag) {
      // The last receive skips the middle word.
      const iovec parts[] = {{&halves[tag][0], tag == 5 ? 4U : 8U}, {&halves[tag][2], 4}};
      const fi_msg_tagged call{parts, nullptr, tag == 5 ? 2U : 1U, pair.from, tag, 0, nullptr, 0};
      check(fi_trecvmsg(pair.receiver.get(), &call, tag != 1 ? FI_COMPLETION : 0), "fi_trecvmsg");
    }
    for (const uint32_t tag : {0, 1, 3, 2, 5, 4}) {
      const uint32_t message[] = {10 + tag, 20 + tag};
      pair.sender.inject(pair.to, message, sizeof message, tag);
    }
    std::vector<uint64_t> tags;
    for (const fi_cq_tagged_entry& entry : pair.read(5, 100)) tags.push_back(entry.tag);
    CHECK(tags == std::vector<uint64_t>({0, 3, 2, 5, 4}));
    for (uint32_t tag = 0; tag < 6; ++tag)
      CHECK(halves[tag][0] == 10 + tag && halves[tag][tag == 5 ? 2 : 1] == 20 + tag &&
            halves[tag][tag == 5 ? 1 : 2] == 0);
  });
}

TEST_IN(kShm, a_tight_loop_sees_a_message_at_its_next_poll_or_peek) {
  run(1, [](Rank&) {
    Neighbours pair;
    for (uint64_t round = 0; round < 70; ++round) {
      uint64_t word = 0;
      Request request;
      pair.receiver.receive(pair.from, &word, 8, 1, request);
      spin(pair.receiver, round);
      pair.sender.inject(pair.to, &round, 8, 1);
      pair.receiver.poll();
      CHECK(request.done && word == round);

      const auto peek = [&](uint64_t tag) {
        const fi_msg_tagged call{nullptr, nullptr, 0, pair.from, tag, 0, &request, 0};
        check(fi_trecvmsg(pair.receiver.get(), &call, FI_PEEK), "fi_trecvmsg");
      };
      spin(pair.receiver, round);
      peek(2);
      pair.sender.inject(pair.to, &round, 8, 2);
      peek(2);
      const fi_cq_err_entry miss = pair.read_error();
      CHECK(miss.err == FI_ENOMSG && miss.op_context == &request && miss.tag == 2);
      CHECK_EQ(pair.read(1, 100)[0].len, 8);
      // The message is now unexpected, and the rings are empty.
      spin(pair.receiver, round);
      peek(2);
      peek(3);
      CHECK_EQ(pair.read(1, 100)[0].tag, 2);
      CHECK_EQ(pair.read_error().tag, 3);
      pair.receiver.receive_now(pair.from, &word, 8, 2);
    }
  });
}

TEST_IN(kShm, a_tight_loop_sends_what_is_queued_at_its_next_poll) {
  const Setting silent = no_async_progress();
  run(1, [](Rank&) {
    Neighbours pair;
    const uint64_t word = 0;
    for (size_t round = 0; round < 8; ++round) {
      spin(pair.sender, round);
      const uint64_t expected = pair.receiver.counter("messages_received");
      size_t sent = 0;
      for (; sent < 128; ++sent) pair.sender.inject(pair.to, &word, 8, 0);
      Request queued;
      pair.sender.send(pair.to, &word, 8, 0, queued);
      for (Patience patience("a full ring");
           pair.receiver.counter("messages_received") < expected + sent; patience.spend())
        pair.receiver.poll();
      pair.sender.poll();
      CHECK(queued.done);
      pair.receiver.poll();
    }
  });
}

TEST_IN(kShm | kTcp, delivery_is_reported_once_the_receiver_has_the_bytes_and_no_sooner) {
  const Setting silent = no_async_progress();
  run(1, [](Rank&) {
    Neighbours pair;
    // Alone, in runs, and more than the ring holds; with a receive, and unexpected.
    for (const size_t count : {1, 1, 5, 300}) {
      for (const bool is_posted : {true, false}) {
        std::vector<uint64_t> words(count, UINT64_MAX);
        std::vector<uint64_t> sent(count);
        std::vector<Request> sends(count);
        std::vector<Request> receives(count);
        const auto post = [&] {
          for (size_t i = 0; i < count; ++i)
            pair.receiver.receive(pair.from, &words[i], 8, i, receives[i]);
        };
        if (is_posted) post();
        const uint64_t before = pair.receiver.counter("messages_received");
        for (size_t i = 0; i < count; ++i)
          send_with(pair.sender, pair.to, &(sent[i] = i), 8, i, sends[i],
                    FI_COMPLETION | FI_DELIVERY_COMPLETE);
        // The receiver polls only until it has each message, so its answer cannot wait for more.
        for (Patience patience("delivery"); !sends.back().done; patience.spend()) {
          pair.sender.poll();
          const uint64_t arrived = pair.receiver.counter("messages_received") - before;
          CHECK(arrived == count || !sends[arrived].done);
          if (arrived != count) pair.receiver.poll();
        }
        if (!is_posted) post();
        for (size_t i = 0; i < count; ++i) {
          pair.receiver.wait(receives[i]);
          CHECK(words[i] == i && sends[i].done && sends[i].error == 0);
          CHECK(sends[i].entry.len == 8 && sends[i].entry.flags == (FI_SEND | FI_TAGGED));
        }
      }
    }
  });
}

TEST_IN(kShm, a_rank_that_polls_rarely_after_a_tight_wait_soon_finds_a_new_peer) {
  const Setting silent = no_async_progress();
  run(1, [](Rank&) {
    Neighbours pair;
    Request request;
    pair.receiver.receive(pair.from, nullptr, 0, 1, request);
    spin(pair.receiver, 0);
    pair.sender.inject(pair.to, nullptr, 0, 1);
    pair.receiver.wait(request);

    Endpoint newcomer;
    Request sent;
    pair.receiver.receive(FI_ADDR_UNSPEC, nullptr, 0, 2, request);
    newcomer.send(newcomer.insert(pair.receiver.name()), nullptr, 0, 2, sent);
    for (int polls = 0; polls < 4; ++polls) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      pair.receiver.poll();
    }
    CHECK(request.done);
  });
}
