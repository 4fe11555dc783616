// The stand-in for libatb.so. An operation is the kernel of its name in tests/cann/kernels/atb.py.
//
// torch_npu ships no header of ATB, so the types here have just the layout that its binary expects.
#include <cstring>
#include <vector>

#include "runtime.h"

extern "C" {
void* aclCreateTensor(const int64_t*, uint64_t, int, const int64_t*, int64_t, int, const int64_t*,
                      uint64_t, void*);
void* aclCreateIntArray(const int64_t*, uint64_t);
void* aclCreateTensorList(void**, uint64_t);
int aclDestroyTensor(void*);
int cann_prepare(const char*, uint64_t*, void**, const char*, ...), cann_launch(void*, void*);
}

namespace atb {
struct Tensor {
  int dtype, format;
  int64_t shape[8];
  uint64_t rank;
  void *on_device, *on_host;
  uint64_t bytes;
};
struct Tensors {
  size_t capacity, count;
  Tensor items[65];
  Tensor* heap;
};
struct VariantPack {
  Tensors inputs, outputs;
};

struct Context {
  virtual ~Context() = default;
  virtual int SetExecuteStream(void* given) { return stream = given, kOk; }
  virtual void* GetExecuteStream() const { return stream; }
  void* stream = nullptr;
};
int CreateContext(Context** context) { return *context = new Context, kOk; }
int DestroyContext(Context* context) { return delete context, kOk; }

// Those on the host are lengths, in int32.
static void* handle(const Tensor& tensor) {
  std::vector<int64_t> strides(tensor.rank);
  int64_t count = 1;
  for (int axis = tensor.rank; axis--; count *= tensor.shape[axis]) strides[axis] = count;
  if (auto* lengths = (int32_t*)tensor.on_host)
    return aclCreateIntArray(std::vector<int64_t>(lengths, lengths + count).data(), count);
  return aclCreateTensor(tensor.shape, tensor.rank, tensor.dtype, strides.data(), 0, tensor.format,
                         &count, 1, tensor.on_device);
}

struct Operation {
  virtual ~Operation() = default;
  virtual std::string GetName() const { return name; }
  virtual int InferShape() const { return kInvalidParameter; }
  virtual uint32_t GetInputNum() const { return 0; }
  virtual uint32_t GetOutputNum() const { return 0; }
  virtual int Setup(const VariantPack&, uint64_t& workspace, Context*) { return workspace = 0, kOk; }
  virtual int Execute(const VariantPack& pack, uint8_t*, uint64_t workspace, Context* context) {
    std::vector<void*> inputs;
    for (size_t at = 0; at < pack.inputs.count; at++) inputs.push_back(handle(pack.inputs.items[at]));
    void *executor, *given[] = {
        aclCreateTensorList(inputs.data(), inputs.size()),
        aclCreateIntArray(fields.data(), fields.size()), handle(pack.outputs.items[0]),
        pack.outputs.count > 1 ? handle(pack.outputs.items[1]) : nullptr};
    cann_prepare(name, &workspace, &executor, "hhhh", given[0], given[1], given[2], given[3]);
    for (void* each : given) aclDestroyTensor(each);
    return cann_launch(executor, context->stream);
  }
  const char* name;
  std::vector<int64_t> fields;  // The first 32-bit fields of its parameters.
};
int DestroyOperation(Operation* operation) { return delete operation, kOk; }

template <class Parameters>
int CreateOperation(const Parameters&, Operation**);

#define OPERATION(kind, count)                                                   \
  namespace infer {                                                              \
  struct kind##Param {                                                           \
    int32_t fields[count];                                                       \
  };                                                                             \
  }                                                                              \
  template <>                                                                    \
  int CreateOperation(const infer::kind##Param& given, Operation** operation) {  \
    *operation = new Operation;                                                  \
    (*operation)->name = "Atb" #kind;                                            \
    (*operation)->fields.assign(given.fields, given.fields + count);             \
    return kOk;                                                                  \
  }
OPERATION(Elewise, 1)
OPERATION(GroupTopk, 1)
OPERATION(Linear, 1)
OPERATION(PagedAttention, 3)
OPERATION(ReshapeAndCache, 1)
OPERATION(RmsNorm, 1)
OPERATION(Rope, 1)
OPERATION(SelfAttention, 6)

struct Utils {
  static uint64_t GetTensorSize(const Tensor&);
};
uint64_t Utils::GetTensorSize(const Tensor&) { return 0; }  // No operation here reads it.
}  // namespace atb
