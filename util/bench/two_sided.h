// The two-sided workloads, written once for libfabric and for MPI.
//
// A Messenger joins two processes and has: is_first(); send(data, size, tag) and
// receive(data, size, tag), which start operations; wait_all(); and probe(tag), which waits for a
// message.
#pragma once

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "client/pattern.h"

namespace keel::bench {

constexpr size_t kWindow = 64;

inline void expect_data(bool is_right) {
  if (!is_right) throw std::runtime_error("WRONG DATA was received");
}

template <class Action>
double nanoseconds_of(Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
}

// Ordinary memory, as applications have it.
class Buffer {
 public:
  Buffer(size_t size, uint64_t seed)
      : data_(static_cast<char*>(std::malloc(size + 1)), std::free), size_(size) {
    if (!data_) throw std::bad_alloc();
    client::fill_pattern(data(), size, seed);
  }

  char* data() const { return data_.get(); }
  void expect(uint64_t seed) const { expect_data(client::has_pattern(data(), size_, seed)); }

 private:
  std::unique_ptr<char, void (*)(void*)> data_;
  size_t size_;
};

// Runs `step` for a tenth as long to warm up, then returns its mean time in nanoseconds.
template <class Step>
double time_steps(size_t steps, Step step) {
  for (size_t i = 0; i < steps / 10 + 2; ++i) step();
  return nanoseconds_of([&] {
           for (size_t i = 0; i < steps; ++i) step();
         }) /
         static_cast<double>(steps);
}

// Reads the whole of a buffer of at least 64 bytes, which must hold nothing but `value`.
inline void expect_filled(const char* data, size_t size, unsigned char value) {
  // The first 64 bytes all equal `value`, and the rest repeat them. The shift by a whole cache line
  // keeps the long comparison aligned.
  expect_data(static_cast<unsigned char>(data[0]) == value &&
              std::memcmp(data, data + 1, 63) == 0 && std::memcmp(data, data + 64, size - 64) == 0);
}

// With `touched`, the sender writes and the receiver reads the whole buffer each time.
enum class Manner { plain, touched, probed };

template <class Messenger>
double ping_pong(Messenger& link, char* out, char* in, size_t size, size_t steps, Manner manner) {
  const bool touches = manner == Manner::touched;
  client::fill_pattern(out, size, link.is_first() ? 1 : 2);
  client::fill_pattern(in, size, 0);
  unsigned char round = 0;
  const auto send = [&] {
    if (touches) std::memset(out, round, size);
    link.send(out, size, 0);
  };
  const auto receive = [&] {
    if (manner == Manner::probed) link.probe(0);
    link.receive(in, size, 0);
    link.wait_all();
    if (touches) expect_filled(in, size, round);
  };
  const double time = time_steps(steps, [&] {
    ++round;
    if (link.is_first()) {
      send();
      receive();
    } else {
      receive();
      send();
      link.wait_all();
    }
  });
  expect_data(touches || client::has_pattern(in, size, link.is_first() ? 2 : 1));
  return time / 2;
}

// The buffers are parts of an array that lasts as long as the process, and has been in use for
// seconds.
template <class Messenger>
double reused_ping_pong(Messenger& link, size_t size, size_t steps) {
  constexpr size_t kMargin = size_t{3} << 20;
  static std::map<size_t, Buffer> arrays;
  const auto [array, is_new] = arrays.try_emplace(size, 2 * size + 3 * kMargin, 0);
  char* out = array->second.data() + kMargin;
  char* in = out + size + kMargin;
  if (is_new) ping_pong(link, out, in, size, 40'000'000'000 / size, Manner::plain);
  return ping_pong(link, out, in, size, steps, Manner::plain);
}

// Both sides write a buffer, exchange it and read what came, as in a halo exchange.
template <class Messenger>
void swap_once(Messenger& link, char* out, char* in, size_t size, unsigned char round) {
  std::memset(out, round + link.is_first(), size);
  link.receive(in, size, 0);
  link.send(out, size, 0);
  link.wait_all();
  expect_filled(in, size, round + !link.is_first());
}

template <class Messenger>
double swaps(Messenger& link, size_t size, size_t steps) {
  const Buffer out(size, 0);
  const Buffer in(size, 0);
  unsigned char round = 0;
  return time_steps(steps, [&] { swap_once(link, out.data(), in.data(), size, ++round); });
}

// The same with new pages each time, as a program gets that allocates its large arrays afresh.
template <class Messenger>
double fresh_swaps(Messenger& link, size_t size, size_t steps) {
  unsigned char round = 0;
  return time_steps(steps, [&] {
    void* both =
        mmap(nullptr, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (both == MAP_FAILED) throw std::bad_alloc();
    swap_once(link, static_cast<char*>(both), static_cast<char*>(both) + size, size, ++round);
    munmap(both, 2 * size);
  });
}

template <class Messenger>
double windows(Messenger& link, size_t size, size_t steps) {
  const Buffer buffer(size, link.is_first() ? 1 : 0);
  char token = 0;
  const double time = time_steps(steps, [&] {
    for (size_t i = 0; i < kWindow; ++i)
      link.is_first() ? link.send(buffer.data(), size, 0) : link.receive(buffer.data(), size, 0);
    link.wait_all();
    link.is_first() ? link.receive(&token, 1, 1) : link.send(&token, 1, 1);
    link.wait_all();
  });
  buffer.expect(1);
  return time / kWindow;
}

// The receives are posted only once a later message has come.
template <class Messenger>
double unexpected_windows(Messenger& link, size_t size, size_t steps) {
  const Buffer buffer(size, link.is_first() ? 1 : 0);
  char tokens[2] = {};
  const double time = time_steps(steps, [&] {
    if (link.is_first()) {
      for (size_t i = 0; i < kWindow; ++i) link.send(buffer.data(), size, 0);
      link.send(&tokens[0], 1, 1);
      link.receive(&tokens[1], 1, 1);
    } else {
      link.receive(&tokens[0], 1, 1);
      link.wait_all();
      for (size_t i = 0; i < kWindow; ++i) link.receive(buffer.data(), size, 0);
      link.wait_all();
      link.send(&tokens[1], 1, 1);
    }
    link.wait_all();
  });
  buffer.expect(1);
  return time / kWindow;
}

// Times the matching alone: the receives are posted before the clock starts.
template <class Messenger>
double reverse_matches(Messenger& link, size_t count, size_t steps) {
  const Buffer buffer(count * 8, link.is_first() ? 0 : 1);
  char token = 0;
  std::chrono::duration<double, std::nano> total{};
  for (size_t step = 0; step <= steps; ++step) {
    if (link.is_first()) {
      for (size_t tag = 0; tag < count; ++tag) link.receive(buffer.data() + 8 * tag, 8, 1 + tag);
      const auto start = std::chrono::steady_clock::now();
      link.send(&token, 1, 0);
      link.wait_all();
      if (step != 0) total += std::chrono::steady_clock::now() - start;
    } else {
      link.receive(&token, 1, 0);
      link.wait_all();
      for (size_t tag = count; tag-- > 0;) link.send(buffer.data() + 8 * tag, 8, 1 + tag);
      link.wait_all();
    }
  }
  buffer.expect(1);
  return total.count() / static_cast<double>(steps * count);
}

// Returns nanoseconds per operation, or a negative number if `work` is not two-sided.
template <class Messenger>
double run_two_sided(Messenger& link, const std::string& work, size_t size, size_t steps) {
  if (work == "pingpong" || work == "touched" || work == "probed")
    return ping_pong(link, Buffer(size, 0).data(), Buffer(size, 0).data(), size, steps,
                     work == "touched"  ? Manner::touched
                     : work == "probed" ? Manner::probed
                                        : Manner::plain);
  if (work == "reused") return reused_ping_pong(link, size, steps);
  if (work == "late-window") return unexpected_windows(link, size, steps);
  if (work == "swap") return swaps(link, size, steps);
  if (work == "fresh") return fresh_swaps(link, size, steps);
  if (work == "window") return windows(link, size, steps);
  if (work == "reverse") return reverse_matches(link, size, steps);
  return -1;
}

}  // namespace keel::bench
