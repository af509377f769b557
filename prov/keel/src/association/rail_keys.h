// The rails that a peer has opened to us, and the keys with which it reads our buffers on them.
#pragma once

#include <deque>
#include <list>
#include <map>

#include "association/wire.h"

namespace keel::association {

struct Association;

class RailKeys {
 public:
  RailKeys() = default;
  RailKeys(const RailKeys&) = delete;
  RailKeys& operator=(const RailKeys&) = delete;
  ~RailKeys() { close_all(); }

  // Opens a buffer on every rail, present or future, until `withdraw`. Throws std::bad_alloc.
  void share(uint64_t number, LocalBuffer buffer, bool may_lend);
  void withdraw(uint64_t number) noexcept;
  // Sends the keys that the peer lacks, on the ordered link. Returns false if the link has no room.
  bool tell(const Association& association) noexcept;

  size_t count() const { return rails_.size(); }
  // `adopt` must follow `reserve`, which throws std::bad_alloc.
  void reserve() { spare_.resize(1); }
  void adopt(Link& link) noexcept;
  // A rail has come up, and needs all the keys.
  void renew() noexcept;
  // Returns false if the link is not a rail that the peer has opened.
  bool close(const Link& link) noexcept;
  void close_all() noexcept;
  void each_link(auto visit) const {
    for (const Served& rail : rails_) visit(*rail.link);
  }

 private:
  struct Shared {
    LocalBuffer buffer;
    bool may_lend;
  };
  struct Served {
    Link* link = nullptr;
    std::map<uint64_t, RemoteKey> keys;
  };

  static RemoteBuffer key_for(Served& rail, uint64_t number, const Shared& shared) noexcept;

  std::map<uint64_t, Shared> shared_;
  std::deque<uint64_t> untold_;
  std::list<Served> rails_;
  std::list<Served> spare_;
};

}  // namespace keel::association
