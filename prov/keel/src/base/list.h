// Intrusive lists, so that queueing an object never allocates.
#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>

namespace keel {

// An element can unlink itself without knowing its list, and does so when it is destroyed.
using ListHook =
    boost::intrusive::list_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <class T, ListHook T::*Hook = &T::hook>
using List = boost::intrusive::list<T, boost::intrusive::member_hook<T, ListHook, Hook>,
                                    boost::intrusive::constant_time_size<false>>;

// Like ListHook, but a base class, so that derived types can share one hook.
using BaseHook =
    boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <class T>
using Queue = boost::intrusive::list<T, boost::intrusive::base_hook<BaseHook>,
                                     boost::intrusive::constant_time_size<false>>;

// Like ListHook, but for an Index: a tree ordered by a key that several elements may share.
struct SetHook
    : boost::intrusive::set_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>,
                                        boost::intrusive::optimize_size<true>> {
  // The node's colour is stored in a bit of its parent pointer. Boost leaves that bit unset, and
  // memcheck then takes the whole pointer for uninitialised.
  SetHook() { hooktags::node_traits::set_color(this_ptr(), hooktags::node_traits::red()); }
};
template <class T, class Key, Key T::*Member>
struct KeyIn {
  using type = Key;
  const Key& operator()(const T& element) const { return element.*Member; }
};
template <class T, SetHook T::*Hook, class KeyOf>
using Index = boost::intrusive::multiset<T, boost::intrusive::member_hook<T, SetHook, Hook>,
                                         boost::intrusive::key_of_value<KeyOf>,
                                         boost::intrusive::constant_time_size<false>>;

// As `is_linked`, but in one comparison: a hook that has left its list points nowhere.
inline bool is_listed(const ListHook& hook) {
  return !boost::intrusive::circular_list_algorithms<
      boost::intrusive::list_node_traits<void*>>::inited(hook.this_ptr());
}

// Takes the element out of any list that it is in, and appends it to this one.
template <class AnyList>
void move_to(AnyList& list, typename AnyList::reference element) {
  using Algorithms = typename AnyList::node_algorithms;
  auto* node = AnyList::value_traits::to_node_ptr(element);
  if (!Algorithms::inited(node)) Algorithms::unlink(node);
  Algorithms::link_before(list.end().pointed_node(), node);
}

}  // namespace keel
