// Intrusive lists, so that queueing an object never allocates.
#pragma once

#include <boost/intrusive/list.hpp>

namespace keel {

// An element can leave its list without naming it, and does so when it is destroyed.
using ListHook =
    boost::intrusive::list_member_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;

template <class T, ListHook T::*Hook = &T::hook>
using List = boost::intrusive::list<T, boost::intrusive::member_hook<T, ListHook, Hook>,
                                    boost::intrusive::constant_time_size<false>>;

}  // namespace keel
