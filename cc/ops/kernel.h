// Writes a TensorFlow op as a small C++ class, on the C API.
//
// A kernel has a constructor that takes `const Attributes&` and `void Compute(Call&) const`. Either
// may throw tf_ps::Error. Kernels are synchronous: asynchronous ones on the C API crash before
// TensorFlow 2.22.
#ifndef CC_OPS_KERNEL_H_
#define CC_OPS_KERNEL_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cc/base/error.h"
#include "cc/ops/c_api.h"

namespace tf_ps::ops {

using Shape = std::vector<int64_t>;
constexpr int64_t kUnknown = -1;

// For an error's message. It is spelt out only if there is an error.
struct Printed {
  const Shape& shape;
};
std::ostream& operator<<(std::ostream& out, Printed printed);

// Valid until Compute returns.
template <class T>
struct Tensor {
  T* data;
  Shape shape;
  size_t size;

  T& operator[](size_t i) const { return data[i]; }
  T scalar() const {
    Require(size == 1, "expected a scalar, but got ", size, " values");
    return data[0];
  }
};

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* context) : context_(context) {}
  int64_t Int(const char* name) const;
  bool Bool(const char* name) const;
  std::string String(const char* name) const;
  // Of a string. It stands for a list, which takes more of the C API to read.
  std::vector<std::string> Lines(const char* name) const;

 private:
  TF_OpKernelConstruction* context_;
};

class Call {
 public:
  explicit Call(TF_OpKernelContext* context) : context_(context) {}

  template <class T>
  Tensor<const T> Input(int index) {
    return View<const T>(GetInput(index));
  }
  template <class T>
  Tensor<T> Output(int index, const Shape& shape) {
    return View<T>(AllocateOutput(index, shape, sizeof(T)));
  }

 private:
  template <class T>
  static Tensor<T> View(TF_Tensor* tensor) {
    Tensor<T> view{static_cast<T*>(TF_TensorData(tensor)), Shape(TF_NumDims(tensor)), 1};
    for (size_t i = 0; i < view.shape.size(); ++i) view.size *= view.shape[i] = TF_Dim(tensor, i);
    return view;
  }
  TF_Tensor* GetInput(int index);
  TF_Tensor* AllocateOutput(int index, const Shape& shape, size_t element_bytes);

  TF_OpKernelContext* context_;
  std::vector<std::unique_ptr<TF_Tensor, void (*)(TF_Tensor*)>> tensors_;
};

// What a shape function can say. The C API hides attributes from it, so the Python wrappers add the
// sizes that follow from them.
class Shapes {
 public:
  explicit Shapes(TF_ShapeInferenceContext* context) : context_(context) {}
  void RequireRank(int input, int rank);
  void Set(int output, const Shape& shape);
  void SetLike(int output, int input);
  void SetAllUnknown();

 private:
  TF_ShapeInferenceContext* context_;
};

struct Signature {
  const char* name;
  std::vector<const char*> inputs, outputs, attributes;
  bool stateful = false;
};

namespace internal {
// Runs `body`; if it throws, hands the error to `report` as a status.
void Guard(const std::function<void()>& body, const std::function<void(TF_Status*)>& report);
void Register(const Signature& signature, void (*infer)(TF_ShapeInferenceContext*, TF_Status*),
              TF_KernelBuilder* kernel);
}  // namespace internal

// Defines the op and its CPU kernel. `Kernel::InferShapes(Shapes&)` is its shape function.
template <class Kernel>
bool Register(const Signature& signature) {
  auto infer = [](TF_ShapeInferenceContext* context, TF_Status* out) {
    Shapes shapes(context);
    internal::Guard([&] { Kernel::InferShapes(shapes); },
                    [&](TF_Status* s) { TF_SetStatus(out, TF_GetCode(s), TF_Message(s)); });
  };
  auto create = [](TF_OpKernelConstruction* context) -> void* {
    Kernel* kernel = nullptr;
    internal::Guard([&] { kernel = new Kernel(Attributes(context)); },
                    [&](TF_Status* s) { TF_OpKernelConstruction_Failure(context, s); });
    return kernel;
  };
  auto compute = [](void* kernel, TF_OpKernelContext* context) {
    Call call(context);
    internal::Guard([&] { static_cast<const Kernel*>(kernel)->Compute(call); },
                    [&](TF_Status* s) { TF_OpKernelContext_Failure(context, s); });
  };
  auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  internal::Register(signature, infer,
                     TF_NewKernelBuilder(signature.name, "CPU", create, compute, destroy));
  return true;
}

}  // namespace tf_ps::ops

#endif  // CC_OPS_KERNEL_H_
