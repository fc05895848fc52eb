#include "cc/ops/kernel.h"

#include <new>

namespace tf_ps::ops {
namespace {

class Status {
 public:
  operator TF_Status*() const { return status_.get(); }
  void Check() const {
    if (const int code = TF_GetCode(*this)) throw Error(Code(code), TF_Message(*this));
  }

 private:
  std::unique_ptr<TF_Status, void (*)(TF_Status*)> status_{TF_NewStatus(), TF_DeleteStatus};
};

// An op on many features would otherwise allocate hundreds at each step.
const Status& StatusOfThread() {
  thread_local const Status status;
  TF_SetStatus(status, TF_Code{}, "");
  return status;
}

using ShapeHandle = std::unique_ptr<TF_ShapeHandle, void (*)(TF_ShapeHandle*)>;

ShapeHandle Own(TF_ShapeHandle* handle) { return {handle, TF_DeleteShapeHandle}; }

ShapeHandle InputShape(TF_ShapeInferenceContext* context, int input) {
  Status status;
  ShapeHandle shape = Own(TF_NewShapeHandle());
  TF_ShapeInferenceContextGetInput(context, input, shape.get(), status);
  status.Check();
  return shape;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Printed printed) {
  out << '[';
  for (size_t i = 0; i < printed.shape.size(); ++i) out << (i ? ", " : "") << printed.shape[i];
  return out << ']';
}

int64_t Attributes::Int(const char* name) const {
  Status status;
  int64_t value = 0;
  TF_OpKernelConstruction_GetAttrInt64(context_, name, &value, status);
  status.Check();
  return value;
}

bool Attributes::Bool(const char* name) const {
  Status status;
  TF_Bool value = 0;
  TF_OpKernelConstruction_GetAttrBool(context_, name, &value, status);
  status.Check();
  return value;
}

std::string Attributes::String(const char* name) const {
  Status status;
  int32_t list_size = 0, size = 0;
  TF_OpKernelConstruction_GetAttrSize(context_, name, &list_size, &size, status);
  status.Check();
  std::string value(size, '\0');
  if (size > 0) TF_OpKernelConstruction_GetAttrString(context_, name, value.data(), size, status);
  status.Check();
  return value;
}

std::vector<std::string> Attributes::Lines(const char* name) const {
  std::vector<std::string> lines;
  std::istringstream text(String(name));
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

TF_Tensor* Call::GetInput(int index) {
  const Status& status = StatusOfThread();
  TF_Tensor* tensor = nullptr;
  TF_GetInput(context_, index, &tensor, status);
  status.Check();
  return tensors_.emplace_back(tensor, TF_DeleteTensor).get();
}

TF_Tensor* Call::AllocateOutput(int index, const Shape& shape, size_t element_bytes) {
  size_t bytes = element_bytes;
  for (int64_t size : shape) bytes *= size;
  const Status& status = StatusOfThread();
  TF_Tensor* tensor = TF_AllocateOutput(context_, index, TF_ExpectedOutputDataType(context_, index),
                                        shape.data(), shape.size(), bytes, status);
  status.Check();
  return tensors_.emplace_back(tensor, TF_DeleteTensor).get();
}

void Shapes::RequireRank(int input, int rank) {
  Status status;
  TF_ShapeInferenceContextWithRank(context_, InputShape(context_, input).get(), rank,
                                   Own(TF_NewShapeHandle()).get(), status);
  status.Check();
}

void Shapes::Set(int output, const Shape& shape) {
  Status status;
  ShapeHandle result = Own(TF_ShapeInferenceContextScalar(context_));
  for (int64_t size : shape) {
    ShapeHandle axis = Own(TF_ShapeInferenceContextVectorFromSize(context_, size));
    TF_ShapeInferenceContextConcatenateShapes(context_, result.get(), axis.get(), result.get(),
                                              status);
    status.Check();
  }
  TF_ShapeInferenceContextSetOutput(context_, output, result.get(), status);
  status.Check();
}

void Shapes::SetLike(int output, int input) {
  Status status;
  TF_ShapeInferenceContextSetOutput(context_, output, InputShape(context_, input).get(), status);
  status.Check();
}

void Shapes::SetAllUnknown() {
  // The C API declares a function for this, but TensorFlow lacks it. A new handle has no rank, and
  // so has whatever is joined to it.
  Status status;
  const ShapeHandle unset = Own(TF_NewShapeHandle());
  for (int output = 0; TF_GetCode(status) == TF_Code(0);
       ++output) {  // until there is no such output
    const ShapeHandle unknown = Own(TF_NewShapeHandle());
    TF_ShapeInferenceContextConcatenateShapes(context_, unset.get(), unset.get(), unknown.get(),
                                              status);
    status.Check();
    TF_ShapeInferenceContextSetOutput(context_, output, unknown.get(), status);
  }
}

namespace internal {

void Guard(const std::function<void()>& body, const std::function<void(TF_Status*)>& report) {
  auto fail = [&](Code code, const char* message) {
    Status status;
    TF_SetStatus(status, TF_Code(code), message);
    report(status);
  };
  try {
    body();
  } catch (const Error& error) {
    fail(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    fail(Code::kResourceExhausted, "tf_ps ran out of memory");
  } catch (const std::exception& error) {
    fail(Code::kInternal, error.what());
  }
}

void Register(const Signature& signature, void (*infer)(TF_ShapeInferenceContext*, TF_Status*),
              TF_KernelBuilder* kernel) {
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(signature.name);
  for (const char* input : signature.inputs) TF_OpDefinitionBuilderAddInput(op, input);
  for (const char* output : signature.outputs) TF_OpDefinitionBuilderAddOutput(op, output);
  for (const char* attribute : signature.attributes) TF_OpDefinitionBuilderAddAttr(op, attribute);
  TF_OpDefinitionBuilderSetIsStateful(op, signature.stateful);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, infer);
  // A bad definition is reported by tf.load_op_library, which is running this.
  TF_RegisterOpDefinition(op, Status());
  TF_RegisterKernelBuilder(signature.name, kernel, Status());
}

}  // namespace internal
}  // namespace tf_ps::ops
