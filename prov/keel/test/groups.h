#pragma once

namespace keel::test {

// TEST is in the first. The other two need userfaultfd.
enum UnitGroups : unsigned { kPlain = 1, kCache = 2, kLongCache = 4 };

}  // namespace keel::test
