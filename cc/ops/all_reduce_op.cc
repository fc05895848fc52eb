// The sum of a tensor over a job's synchronous workers. It holds a thread until all have come.

#include <algorithm>

#include "cc/ops/kernel.h"
#include "cc/socket/all_reduce.h"

namespace tf_ps::ops {
namespace {

template <class T>
struct SumOverWorkers {
  explicit SumOverWorkers(const Attributes&) {}

  static void InferShapes(Shapes& shapes) { shapes.SetLike(0, 0); }

  void Compute(Call& call) const {
    const std::shared_ptr<AllReduce> all_reduce = TheAllReduce();
    if (!all_reduce) Fail(Code::kFailedPrecondition, "this process has no synchronous workers");
    const Tensor<const T> own = call.Input<T>(0);
    const Tensor<T> sum = call.Output<T>(0, own.shape);
    std::copy_n(own.data, own.size, sum.data);
    all_reduce->Sum(sum.data, sum.size);
  }
};

// Stateful, so that a graph runs them in the order of its program.
const bool kRegistered =
    Register<SumOverWorkers<float>>(
        {"TfPsAllReduceFloat", {"own: float"}, {"sum: float"}, {}, /*stateful=*/true}) &&
    Register<SumOverWorkers<double>>(
        {"TfPsAllReduceDouble", {"own: double"}, {"sum: double"}, {}, /*stateful=*/true}) &&
    Register<SumOverWorkers<int64_t>>(
        {"TfPsAllReduceInt64", {"own: int64"}, {"sum: int64"}, {}, /*stateful=*/true});

}  // namespace
}  // namespace tf_ps::ops
