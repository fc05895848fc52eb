#ifndef TESTS_CC_FAILING_ALLOCATION_H_
#define TESTS_CC_FAILING_ALLOCATION_H_

#include <cstddef>
#include <functional>

namespace tf_ps {

// Runs `work`, in which this thread's `new` throws once, after so many `allocations`. Returns
// whether it came to that.
bool FailsAfter(size_t allocations, const std::function<void()>& work);

}  // namespace tf_ps

#endif  // TESTS_CC_FAILING_ALLOCATION_H_
