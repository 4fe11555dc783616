// Keeps calls out of the agent's dispatch mode: those that are not taken need no Python, and under
// coverage `all` a plain call on the host needs only its label.
//
// It is a kernel at the dispatcher's Python key, which is reached only while a mode or a tensor
// subclass is in play. Whatever it does not know goes on to PyTorch's own fallback for that key.
// A second kernel counts the collectives that are not chosen, in front of that of launches.py.
// gate_build.py builds it against the job's torch, with -fno-access-control to reach that fallback.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "host_call.h"

TORCH_LIBRARY_FRAGMENT(npu_probe, library) {
  library.def("begin(int number, int room, int[] storages, int[] written) -> int");
  library.def("end(int[] parts, int[] storages, Any rest, float kernel_seconds) -> ()");
}

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::impl::TorchDispatchModeTLS;
using Stack = std::vector<c10::IValue>;

enum Kind { kComputes, kComputesNothing, kComposite, kComputesPlainly };
enum Count { kRepeats, kNotComputing, kOnHost, kComposites, kCounts };

// `Turns` in scheduler.py. Python keeps these alive for good.
struct Plan {
  const void* mode;
  int64_t* calls;  // Null if every call that computes is for Python to decide.
  const int64_t* taken;
  const int64_t* generation;
  int64_t idle;  // Whether no call is wanted, or counted.
  int64_t takes_all;
};

// `Launches.attention` in launches.py.
struct Attention {
  volatile int64_t hears_all, in_flight, watches_kernels;
};

// `Series.words` in series.py.
struct Series {
  volatile int64_t count, quiet_until, summed;
};

constexpr uint64_t kIndexBits = 0xffff;
constexpr uint64_t kOnHostIndex = kIndexBits;
constexpr DispatchKeySet kAfterPython(DispatchKeySet::FULL_AFTER, DispatchKey::Python);

std::atomic<const Plan*> plan{nullptr};
const Attention kNoAttention{};
std::atomic<const Attention*> attention{&kNoAttention};
std::atomic<int64_t> counts[kCounts];
// At a signature's low bits: its other bits, and its group's index. A collision costs only time.
std::atomic<uint64_t> signatures[kIndexBits + 1];
thread_local uint64_t signature_in_python = 0;

// It tells apart at least what `_signature` in kernels.py does.
struct Signature {
  uint64_t hash;

  void add(uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
    hash ^= hash >> 29;
  }

  void add_integer(int64_t value) { add(-64 <= value && value <= 64 ? value : 65); }

  bool add(const at::Tensor& tensor) {
    if (!tensor.defined()) return true;
    if (tensor.is_nested() || tensor.layout() != c10::kStrided) return false;
    add(tensor.key_set().raw_repr());
    add(static_cast<uint64_t>(tensor.scalar_type()) << 16 | uint8_t(tensor.device().index()));
    for (int64_t size : tensor.sizes()) add(size);
    for (int64_t stride : tensor.strides()) add(stride);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number() && tensor.scalar_type() == c10::kLong) {
      add_integer(*tensor.const_data_ptr<int64_t>());
    }
    return true;
  }

  // Returns false for a value that has no signature here.
  bool add(const c10::IValue& value) {
    add(static_cast<uint64_t>(value.tag));
    if (value.isTensor()) return add(value.toTensor());
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) {
        if (!add(item)) return false;
      }
    } else if (value.isInt()) {
      add_integer(value.toInt());
    } else if (value.isBool()) {
      add(value.toBool());
    } else if (value.isString()) {
      add(std::hash<std::string>()(value.toStringRef()));
    } else if (value.isDevice()) {
      add(std::hash<c10::Device>()(value.toDevice()));
    }
    return true;
  }
};

bool has_subclass(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().key_set().has(DispatchKey::Python);
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (has_subclass(item)) return true;
    }
  }
  return false;
}

bool is_for(const void* mode, c10::ArrayRef<c10::IValue> arguments) {
  if (TorchDispatchModeTLS::stack_len() != 1) return false;
  const auto& top = TorchDispatchModeTLS::get_stack_at(0);
  if (top->ptr(&top->pyinterpreter()) != mode) return false;
  for (const c10::IValue& argument : arguments) {
    if (has_subclass(argument)) return false;
  }
  return true;
}

void to_python(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack, uint64_t hash) {
  struct Restore {
    uint64_t outer;
    ~Restore() { signature_in_python = outer; }
  } restore{signature_in_python};
  signature_in_python = hash;
  const int index = c10::getDispatchTableIndexForDispatchKey(DispatchKey::Python);
  c10::Dispatcher::singleton().backendFallbackKernels_[index].kernel.callBoxed(op, keys, stack);
}

struct WithoutModes {
  TorchDispatchModeTLS modes = TorchDispatchModeTLS::get_state();
  WithoutModes() { TorchDispatchModeTLS::set_state({}); }
  ~WithoutModes() { TorchDispatchModeTLS::set_state(std::move(modes)); }
};

// Runs the kernel as it would run with no agent: the operators that it calls meet no mode.
void to_kernel(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const WithoutModes guard;
  op.redispatchBoxed(keys & kAfterPython, stack);
}

// Calls `HostCalls` in host_calls.py. As an operator, it passes the job's exceptions on unchanged.
template <class... Values>
Stack call(const c10::OperatorHandle& function, Values&&... values) {
  Stack stack;
  stack.reserve(sizeof...(values));
  (stack.emplace_back(std::forward<Values>(values)), ...);
  // Python takes its kernels back as it exits, even while this thread waits for the GIL.
  if (!function.hasKernelForDispatchKey(DispatchKey::CPU)) return {int64_t(0)};
  const c10::KernelFunction kept = function.operatorDef_->op.kernelForDispatchKey(DispatchKey::CPU);
  kept.callBoxed(function, DispatchKeySet(DispatchKey::CPU), &stack);
  return stack;
}

// Returns false, with the kernel not yet run, if the mode is to see the call.
bool take(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack, int64_t number,
          const probe::Parameters& parameters) {
  static const auto begin = c10::Dispatcher::singleton().findSchemaOrThrow("npu_probe::begin", "");
  static const auto end = c10::Dispatcher::singleton().findSchemaOrThrow("npu_probe::end", "");
  const auto last = [&](size_t count) { return c10::ArrayRef(*stack).slice(stack->size() - count); };
  const c10::FunctionSchema& schema = op.schema();
  probe::HostCall taken;
  const int64_t room = taken.survey(parameters, last(schema.arguments().size()));
  if (room < 0) return false;
  const WithoutModes guard;
  const int64_t store = call(begin, number, room, taken.storages, taken.written)[0].toInt();
  if (!store) return false;
  const auto give_up = [&] { call(end, std::vector<int64_t>(), taken.storages, c10::IValue(), 0.0); };
  if (!taken.is_as_surveyed()) return give_up(), false;
  c10::IValue rest;
  std::chrono::duration<double> in_kernel;
  try {
    taken.read_inputs((probe::Store*)store, schema, parameters, last(schema.arguments().size()));
    const auto began = std::chrono::steady_clock::now();
    op.redispatchBoxed(keys & kAfterPython, stack);
    in_kernel = std::chrono::steady_clock::now() - began;
    rest = taken.read_outputs(last(schema.returns().size()));
  } catch (const std::exception&) {
    give_up();
    throw;
  }
  call(end, taken.parts(), taken.storages, std::move(rest), in_kernel.count());
  return true;
}

// Returns how the call is counted, or kCounts if Python is to see it.
Count decide(const Plan& now, uint64_t hash) {
  const uint64_t entry = signatures[hash & kIndexBits].load(std::memory_order_relaxed);
  if ((entry ^ hash) & ~kIndexBits) return kCounts;
  const uint64_t index = entry & kIndexBits;
  if (index == kOnHostIndex) return kOnHost;
  const int64_t taken = __atomic_load_n(now.taken + index, __ATOMIC_RELAXED);
  if (taken >= 0 && taken <= __atomic_load_n(now.calls + index, __ATOMIC_RELAXED)) return kCounts;
  __atomic_fetch_add(now.calls + index, 1, __ATOMIC_RELAXED);
  return kRepeats;
}

struct Gate : c10::OperatorKernel {
  const Kind kind;
  const int64_t number;  // Python's, for the operator.
  const probe::Parameters parameters;

  Gate(Kind kind, int64_t number, probe::Parameters parameters)
      : kind(kind), number(number), parameters(std::move(parameters)) {}
  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack);
};

void Gate::operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const Plan* now = plan.load(std::memory_order_acquire);
  const size_t size = op.schema().arguments().size();
  const c10::ArrayRef<c10::IValue> arguments(stack->data() + stack->size() - size, size);
  if (now == nullptr || !is_for(now->mode, arguments)) return to_python(op, keys, stack, 0);
  if (now->idle) return to_kernel(op, keys, stack);
  if (kind == kComposite) {
    counts[kComposites].fetch_add(1, std::memory_order_relaxed);
    return op.redispatchBoxed(keys & kAfterPython, stack);
  }
  Count count = kNotComputing;
  if (kind != kComputesNothing) {
    if (attention.load()->watches_kernels) return to_python(op, keys, stack, 0);
    if (now->takes_all && kind == kComputesPlainly && take(op, keys, stack, number, parameters)) return;
    if (now->calls == nullptr) return to_python(op, keys, stack, 0);
    Signature signature{reinterpret_cast<uintptr_t>(&op.operator_name())};
    signature.add(reinterpret_cast<uintptr_t>(now->calls));
    signature.add(__atomic_load_n(now->generation, __ATOMIC_RELAXED));
    for (const c10::IValue& argument : arguments) {
      if (!signature.add(argument)) return to_python(op, keys, stack, 0);
    }
    count = decide(*now, signature.hash);
    if (count == kCounts) return to_python(op, keys, stack, signature.hash);
  }
  counts[count].fetch_add(1, std::memory_order_relaxed);
  to_kernel(op, keys, stack);
}

// A process group, and for a message also its operator, its peer, its tag and its side.
using SeriesKey = std::tuple<const void*, const void*, int64_t, int64_t, bool>;
using Group = c10::intrusive_ptr<torch::CustomClassHolder>;

struct Counted {
  c10::weak_intrusive_ptr<torch::CustomClassHolder> group;  // So that no other gets its address.
  Series* series;
};

struct Launch {
  SeriesKey key;
  const Group& group;
};

std::mutex counted_lock;
auto& counted = *new std::map<SeriesKey, Counted>;
thread_local const Launch* launch_in_python = nullptr;

struct Counter : c10::OperatorKernel {
  const c10::KernelFunction python;
  const int group_at;
  const bool is_message, sums;

  Counter(c10::KernelFunction python, int group_at, bool is_message, bool sums)
      : python(std::move(python)), group_at(group_at), is_message(is_message), sums(sums) {}
  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack);
};

void Counter::operator()(const c10::OperatorHandle& op, DispatchKeySet keys, Stack* stack) {
  const DispatchKeySet below =
      keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  const Attention& now = *attention.load();
  if (keys.has_backend(c10::BackendComponent::MetaBit)) return op.redispatchBoxed(below, stack);
  if (group_at < 0) {
    return now.in_flight ? python.callBoxed(op, keys, stack) : op.redispatchBoxed(below, stack);
  }
  const c10::IValue* arguments = stack->data() + stack->size() - op.schema().arguments().size();
  const Group group = arguments[group_at].toObjectRef().getSlot(0).toCapsule();
  Launch launch{{group.get(), nullptr, 0, 0, false}, group};
  if (is_message) {
    const int64_t peer = arguments[group_at + 1].toInt(), tag = arguments[group_at + 2].toInt();
    launch.key = {group.get(), this, peer, tag, keys.has_backend(c10::BackendComponent::CPUBit)};
  }
  Series* series = nullptr;
  if (!now.hears_all) {
    const std::lock_guard<std::mutex> lock(counted_lock);
    if (const auto found = counted.find(launch.key); found != counted.end()) {
      series = found->second.series;
    }
  }
  struct Restore {
    const Launch* outer;
    ~Restore() { launch_in_python = outer; }
  } restore{std::exchange(launch_in_python, &launch)};
  if (series == nullptr || series->count >= series->quiet_until) {
    return python.callBoxed(op, keys, stack);
  }
  int64_t elements = 0;
  if (sums) {
    for (const c10::IValue& tensor : arguments[0].toListRef()) elements += tensor.toTensor().numel();
  }
  op.redispatchBoxed(below, stack);  // A call that is refused does not count.
  series->count = series->count + 1;
  series->summed = series->summed + elements;
}

struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// The kernel is never taken out, since another thread may be inside it. Putting it in changes one
// word of the operator's table, so that is safe while others compute.
EXPORT int probe_gate_add(const char* name, const char* overload, int kind, int number,
                          uint64_t written) noexcept try {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchema({name, overload});
  if (!op || op->hasKernelForDispatchKey(DispatchKey::Python)) return 0;
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<Gate>(Kind(kind), number, probe::Parameters(op->schema(), written)));
  new c10::RegistrationHandleRAII(dispatcher.registerImpl(
      op->operator_name(), DispatchKey::Python, std::move(kernel), {}, nullptr, "by npu-probe"));
  return 1;
} catch (...) {
  return 0;
}

// It replaces a kernel, so no other thread may be calling the operator.
EXPORT int probe_gate_add_collective(const char* name, int group_at, int is_message,
                                     int sums) noexcept try {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto op = dispatcher.findSchemaOrThrow(name, "");
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Counter>(
      op.operatorDef_->op.kernelForDispatchKey(DispatchKey::BackendSelect), group_at, is_message,
      sums));
  NoWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard guard(&handler);
  new c10::RegistrationHandleRAII(dispatcher.registerImpl(op.operator_name(),
      DispatchKey::BackendSelect, std::move(kernel), {}, nullptr, "by npu-probe"));
  return 1;
} catch (...) {
  return 0;
}

EXPORT void probe_gate_attend_to(const Attention* words) { attention.store(words); }

// Ties the launch that this thread has passed to Python to its series.
EXPORT void probe_gate_count_in(Series* series) {
  if (const Launch* launch = std::exchange(launch_in_python, nullptr)) {
    const std::lock_guard<std::mutex> lock(counted_lock);
    counted.insert_or_assign(launch->key, Counted{decltype(Counted::group)(launch->group), series});
  }
}

EXPORT void probe_gate_follow(const Plan* next) { plan.store(next, std::memory_order_release); }

// Ties the signature of the call that this thread has passed to Python to a group.
EXPORT void probe_gate_remember(int index) {
  if (const uint64_t hash = signature_in_python) {
    signatures[hash & kIndexBits].store((hash & ~kIndexBits) | index, std::memory_order_relaxed);
    signature_in_python = 0;
  }
}

// Returns a count since it was last asked for.
EXPORT int64_t probe_gate_count(int which) { return counts[which].exchange(0); }
