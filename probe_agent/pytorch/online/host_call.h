// Copies and encodes a call on the host's tensors, as snapshot.py and codec.py do. gate.cpp uses it
// for the plain calls under coverage `all`, and leaves every other to them.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace probe {

// Python's own time is little beside that of copying more.
constexpr int64_t kMostBytes = 16 << 20;
constexpr size_t kMostTensors = 256;
constexpr int64_t kMostElements = int64_t(1) << 40;  // So that no sum of sizes overflows.
constexpr int64_t kAlignment = 64;

// Protobuf's wire format. The fields' numbers are those of probe.proto.
struct Writer {
  std::string bytes;

  void varint(uint64_t value) {
    for (; value > 0x7f; value >>= 7) bytes.push_back(char(value | 0x80));
    bytes.push_back(char(value));
  }
  void number(int field, uint64_t value) { varint(field << 3), varint(value); }
  void real(int field, double value) { varint(field << 3 | 1), bytes.append((char*)&value, 8); }
  void text(int field, const std::string& value) {
    varint(field << 3 | 2), varint(value.size()), bytes += value;
  }
  template <class Fill>
  void message(int field, Fill fill) {
    varint(field << 3 | 2);
    const size_t start = bytes.size();
    fill();
    Writer length;
    length.varint(bytes.size() - start);
    bytes.insert(start, length.bytes);
  }
};

// What `TensorStore.lend` in tensor_store.py hands over. Positions rise for ever.
struct Store {
  char* memory;
  int64_t capacity, head, oldest, end;

  char* at(int64_t position) const { return memory + position % capacity; }

  // Returns the position of `size` new bytes, or -1 for lack of room.
  int64_t take(int64_t size) {
    int64_t position = head;
    if (position % capacity + size > capacity) position += capacity - position % capacity;
    if (position + size > end) return -1;
    head = position + (size + kAlignment - 1) / kAlignment * kAlignment;
    return position;
  }

  // The same for a copy of the job's memory, which may be one that is already there.
  int64_t keep(const char* source, int64_t size) {
    static std::atomic<int64_t> guesses[4096];  // By address. They may be of another store.
    auto& guess = guesses[(uintptr_t(source) + size) * 0x9e3779b97f4a7c15ULL >> 52];
    int64_t last = guess.load(std::memory_order_relaxed);
    const bool lasts = oldest <= last && last + size <= head && last % capacity + size <= capacity;
    if (lasts && !std::memcmp(at(last), source, size)) return last;
    if ((last = take(size)) >= 0) std::memcpy(at(last), source, size);
    guess.store(last, std::memory_order_relaxed);
    return last;
  }
};

inline const char* dtype_name(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat: return "float32";
    case c10::kBFloat16: return "bfloat16";
    case c10::kHalf: return "float16";
    case c10::kDouble: return "float64";
    case c10::kLong: return "int64";
    case c10::kInt: return "int32";
    case c10::kShort: return "int16";
    case c10::kChar: return "int8";
    case c10::kByte: return "uint8";
    case c10::kBool: return "bool";
    default: return nullptr;
  }
}

// Where a tensor's elements lie, in the order that `Tensor.data` has them.
struct View {
  const void* impl;
  const char* storage = nullptr;  // Null if it has no elements.
  c10::ScalarType dtype;
  c10::DimVector shape, strides;
  int64_t offset;
  bool requires_grad;
  int64_t run = 0, size = 0;  // The bytes that lie together, and all of them.
  c10::SmallVector<std::pair<int64_t, int64_t>, 4> steps;  // Count and bytes, from the inside out.

  // Returns false for a tensor that is not plain.
  bool describe(const at::Tensor& tensor) {
    if (!tensor.is_cpu() || tensor.layout() != c10::kStrided || tensor.is_nested() ||
        !dtype_name(dtype = tensor.scalar_type()) || tensor.is_conj() || tensor.is_neg() ||
        tensor._is_zerotensor() || !tensor.has_storage() ||
        tensor.key_set().has(c10::DispatchKey::Python) ||
        tensor.key_set().has(c10::DispatchKey::Functionalize) || tensor.numel() > kMostElements) {
      return false;
    }
    shape.assign(tensor.sizes().begin(), tensor.sizes().end());
    strides.assign(tensor.strides().begin(), tensor.strides().end());
    impl = tensor.unsafeGetTensorImpl();
    offset = tensor.storage_offset(), requires_grad = tensor.requires_grad();
    if (tensor.numel() == 0) return true;
    const int64_t item = c10::elementSize(dtype);
    int64_t last = offset;
    for (size_t dimension = shape.size(); dimension-- > 0;) {
      if (shape[dimension] == 1 || strides[dimension] == 0) continue;
      const std::pair<int64_t, int64_t> step{shape[dimension], strides[dimension] * item};
      const auto later = [&](const auto& other) { return other.second > step.second; };
      steps.insert(std::find_if(steps.begin(), steps.end(), later), step);
      last += (shape[dimension] - 1) * strides[dimension];
    }
    for (run = item; !steps.empty() && steps[0].second == run; steps.erase(steps.begin())) {
      run *= steps[0].first;
    }
    size = run;
    for (const auto& step : steps) size *= step.first;
    storage = static_cast<const char*>(tensor.storage().data());
    return storage != nullptr && (last + 1) * item <= int64_t(tensor.storage().nbytes());
  }

  // Equal for tensors that share memory. One with no elements shares none.
  int64_t memory() const { return storage ? intptr_t(storage) : intptr_t(impl); }

  const char* first() const { return storage + offset * c10::elementSize(dtype); }

  // Calls `visit` with each run and its place in the copy, until that returns false.
  template <class Visit>
  bool each_run(Visit visit) const {
    c10::DimVector index(steps.size(), 0);
    const char* source = first();
    for (int64_t done = 0; done < size; done += run) {
      if (!visit(source, done)) return false;
      for (size_t level = 0; level < steps.size(); ++level) {
        source += steps[level].second;
        if (++index[level] < steps[level].first) break;
        source -= steps[level].first * steps[level].second, index[level] = 0;
      }
    }
    return true;
  }

  bool operator==(const View& other) const {
    return memory() == other.memory() && offset == other.offset && dtype == other.dtype &&
           shape == other.shape && strides == other.strides && requires_grad == other.requires_grad;
  }
};

// What an integer stands for, by an argument's declared type.
enum Meaning : char { kItself, kDtype, kLayout, kMemoryFormat };

// The arguments of an operator, as they are needed here.
struct Parameters {
  std::vector<Meaning> meanings;
  uint64_t written;  // A bit for each.

  Parameters(const c10::FunctionSchema& schema, uint64_t written) : written(written) {
    for (const c10::Argument& argument : schema.arguments()) {
      c10::TypePtr type = argument.real_type();
      if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
      const c10::TypeKind kind = type->kind();
      meanings.push_back(kind == c10::TypeKind::ScalarTypeType     ? kDtype
                         : kind == c10::TypeKind::LayoutType       ? kLayout
                         : kind == c10::TypeKind::MemoryFormatType ? kMemoryFormat
                                                                   : kItself);
    }
  }
};

// One call. Its steps come in the order in which they stand here.
class HostCall {
 public:
  std::vector<int64_t> storages, written;  // Their addresses. The first is in the order of numbers.

  // Returns the room that it needs in the store, apart from its result, or -1 if it is not plain.
  int64_t survey(const Parameters& parameters, c10::ArrayRef<c10::IValue> arguments) {
    for (size_t at = 0; at < arguments.size(); ++at) {
      const auto note = [&](const at::Tensor& tensor) {
        inputs_.push_back({tensor, bool(parameters.written >> at & 1)});
        return inputs_.back().view.describe(tensor);
      };
      if (!is_plain(arguments[at], parameters.meanings[at], note)) return -1;
    }
    int64_t room = 0, largest = 0;
    for (const Input& input : inputs_) {
      const int64_t size = input.view.size;
      if (input.declared && size) {  // The bytes beside a view would need a guard band.
        const at::Tensor& tensor = input.tensor;
        if (!tensor.is_contiguous() || size != int64_t(tensor.storage().nbytes())) return -1;
        written.push_back(input.view.memory());
      }
      storage_number(input.view);
      room += (size + kAlignment) * (1 + input.declared), largest = std::max(largest, size);
    }
    room += largest;  // The store's end may be of no use.
    return room > kMostBytes || inputs_.size() > kMostTensors ? -1 : room;
  }

  // Whether the arguments lie as they were surveyed. Any Python since then may have freed one.
  bool is_as_surveyed() const {
    return std::all_of(inputs_.begin(), inputs_.end(), [](const Input& input) {
      View now;
      return now.describe(input.tensor) && now == input.view;
    });
  }

  // As in Python, the arguments are left out that end the list and have their defaults.
  void read_inputs(Store* store, const c10::FunctionSchema& schema, const Parameters& parameters,
                   c10::ArrayRef<c10::IValue> arguments) {
    store_ = store;
    const auto& declared = schema.arguments();
    const auto is_default = [&](size_t at) {
      const auto& value = declared[at].default_value();
      return value && value->isTensor() == arguments[at].isTensor() && *value == arguments[at];
    };
    size_t keywords = 0, next = 0;
    while (keywords < declared.size() && !declared[keywords].kwarg_only()) ++keywords;
    size_t given = keywords;
    while (given > 0 && is_default(given - 1)) --given;
    const auto tensor = [&](const at::Tensor&) {
      Input& input = inputs_[next++];
      write_tensor(8, input.view, input.buffer = copy(input.view));
    };
    out_.message(1, [&] {
      for (size_t at = 0; at < arguments.size(); ++at) {
        const auto value = [&] { write(arguments[at], parameters.meanings[at], tensor); };
        if (at < given) {
          out_.message(4, value);
        } else if (at >= keywords && !is_default(at)) {
          out_.message(5, [&] { out_.text(1, declared[at].name()), out_.message(2, value); });
        }
      }
    });
  }

  // Returns None, or if it could not take them the result and each write, with its position.
  c10::IValue read_outputs(c10::ArrayRef<c10::IValue> returned) {
    const c10::IValue result = returned.empty()      ? c10::IValue()
                               : returned.size() == 1 ? returned[0]
                                                      : c10::ivalue::Tuple::create(returned.vec());
    const size_t header_size = out_.bytes.size();
    first_of_side_ = buffers_.size();
    std::vector<size_t> changed;
    for (size_t at = 0; at < inputs_.size(); ++at) {
      if (inputs_[at].declared || has_changed(inputs_[at])) changed.push_back(at);
    }
    bool is_whole = is_plain(result, kItself, [](const at::Tensor&) { return true; });
    const auto tensor = [&](int field, const at::Tensor& live) {
      View view;
      const bool fits = is_whole && buffers_.size() < 2 * kMostTensors && view.describe(live);
      const int buffer = fits ? copy(view) : -1;
      if ((is_whole = buffer >= 0)) write_tensor(field, view, buffer);
    };
    out_.message(1, [&] {
      for (const size_t at : changed) {
        out_.message(7, [&] { out_.number(1, at), tensor(2, inputs_[at].tensor); });
      }
      const auto in_value = [&](const at::Tensor& live) { tensor(8, live); };
      if (is_whole) out_.message(6, [&] { write(result, kItself, in_value); });
    });
    if (is_whole) return {};
    out_.bytes.resize(header_size), buffers_.resize(first_of_side_);
    std::vector<c10::IValue> rest{result};
    for (const size_t at : changed) {
      rest.push_back(c10::ivalue::Tuple::create(int64_t(at), inputs_[at].tensor));
    }
    return c10::ivalue::Tuple::create(std::move(rest));
  }

  // Returns the header's address and size, and then each buffer's offset in the store and size.
  std::vector<int64_t> parts() {
    out_.message(1, [&] {
      for (const Buffer& buffer : buffers_) out_.number(9, buffer.view.size);
    });
    std::vector<int64_t> parts{intptr_t(out_.bytes.data()), int64_t(out_.bytes.size())};
    for (const Buffer& buffer : buffers_) {
      parts.insert(parts.end(), {buffer.position % store_->capacity, buffer.view.size});
    }
    return parts;
  }

 private:
  struct Input {
    at::Tensor tensor;
    bool declared;  // As written.
    View view;
    int buffer;
  };
  struct Buffer {
    View view;
    int64_t position;
  };

  Store* store_ = nullptr;
  Writer out_;
  c10::SmallVector<Input, 4> inputs_;
  c10::SmallVector<Buffer, 6> buffers_;
  size_t first_of_side_ = 0;  // The first buffer on this side of the kernel.

  static bool is_number(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  template <class IsPlain>
  static bool is_plain(const c10::IValue& value, Meaning meaning, const IsPlain& tensor) {
    const auto item = [&](const c10::IValue& each) { return is_plain(each, kItself, tensor); };
    if (value.isTensor()) {
      const at::Tensor& live = value.toTensor();
      if (!live.defined()) return true;
      if (!is_number(live)) return tensor(live);
      const c10::ScalarType type = live.scalar_type();
      const bool is_known = type == c10::kLong || type == c10::kDouble || type == c10::kBool;
      return is_known && live.is_cpu() && !live._is_zerotensor();
    }
    if (value.isList()) return std::all_of(value.toListRef().begin(), value.toListRef().end(), item);
    if (value.isTuple()) {
      const auto& items = value.toTupleRef().elements();
      return std::all_of(items.begin(), items.end(), item);
    }
    if (value.isInt()) return meaning == kItself || symbol(meaning, value.toInt()).second;
    if (value.isDevice()) return value.toDevice() == c10::Device(c10::kCPU);
    return value.isNone() || value.isDouble() || value.isBool() || value.isString();
  }

  // Returns a constant's kind, and its name or null.
  static std::pair<const char*, const char*> symbol(Meaning meaning, int64_t value) {
    if (meaning == kDtype) return {"dtype", dtype_name(c10::ScalarType(value))};
    if (meaning == kLayout) {
      return {"layout", c10::Layout(value) == c10::kStrided ? "strided" : nullptr};
    }
    switch (c10::MemoryFormat(value)) {
      case c10::MemoryFormat::Contiguous: return {"memory_format", "contiguous_format"};
      case c10::MemoryFormat::Preserve: return {"memory_format", "preserve_format"};
      case c10::MemoryFormat::ChannelsLast: return {"memory_format", "channels_last"};
      default: return {"memory_format", nullptr};
    }
  }

  // Writes the fields of a `Value` that `is_plain`.
  template <class Write>
  void write(const c10::IValue& value, Meaning meaning, const Write& tensor) {
    const auto items = [&](int field, c10::ArrayRef<c10::IValue> values) {
      out_.message(field, [&] {
        for (const auto& each : values) out_.message(1, [&] { write(each, kItself, tensor); });
      });
    };
    const auto constant = [&](std::pair<const char*, const char*> words) {
      out_.message(7, [&] { out_.text(1, words.first), out_.text(2, words.second); });
    };
    if (value.isTensor()) {
      const at::Tensor& live = value.toTensor();
      if (!live.defined()) return;
      if (!is_number(live)) return tensor(live);
      const c10::ScalarType type = live.scalar_type();
      write(type == c10::kLong     ? c10::IValue(*live.const_data_ptr<int64_t>())
            : type == c10::kDouble ? c10::IValue(*live.const_data_ptr<double>())
                                   : c10::IValue(*live.const_data_ptr<bool>()),
            kItself, tensor);
    } else if (value.isList()) {
      items(9, value.toListRef());
    } else if (value.isTuple()) {
      items(10, value.toTupleRef().elements());
    } else if (value.isInt() && meaning != kItself) {
      constant(symbol(meaning, value.toInt()));
    } else if (value.isInt()) {
      out_.number(2, uint64_t(value.toInt()) << 1 ^ uint64_t(value.toInt() >> 63));
    } else if (value.isDevice()) {
      constant({"device", "cpu"});
    } else if (value.isDouble()) {
      out_.real(4, value.toDouble());
    } else if (value.isBool()) {
      out_.number(1, value.toBool());
    } else if (value.isString()) {
      out_.text(6, value.toStringRef());
    }
  }

  void write_tensor(int field, const View& view, int buffer) {
    out_.message(field, [&] {
      out_.text(1, dtype_name(view.dtype));
      for (const int64_t size : view.shape) out_.number(2, size);
      for (const int64_t stride : view.strides) out_.number(3, stride);
      out_.number(4, storage_number(view)), out_.number(5, view.offset), out_.text(6, "cpu");
      out_.number(7, view.requires_grad), out_.number(8, buffer);
    });
  }

  size_t storage_number(const View& view) {
    const int64_t key = view.memory();
    const size_t number = std::find(storages.begin(), storages.end(), key) - storages.begin();
    if (number == storages.size()) storages.push_back(key);
    return number;
  }

  // Returns the index of its buffer, or -1 for lack of room.
  int copy(const View& view) {
    for (size_t at = first_of_side_; at < buffers_.size(); ++at) {
      if (buffers_[at].view == view) return at;
    }
    const bool is_dense = view.size && view.steps.empty();
    const int64_t position = is_dense ? store_->keep(view.first(), view.size) : store_->take(view.size);
    if (position < 0) return -1;
    if (char* const target = store_->at(position); !is_dense) {
      view.each_run([&](const char* run, int64_t at) { return std::memcpy(target + at, run, view.run); });
    }
    buffers_.push_back({view, position});
    return buffers_.size() - 1;
  }

  bool has_changed(const Input& input) const {
    View now;
    if (!now.describe(input.tensor) || now.size != input.view.size) return true;
    const char* const before = store_->at(buffers_[input.buffer].position);
    return !now.each_run([&](const char* run, int64_t at) { return !std::memcmp(before + at, run, now.run); });
  }
};

}  // namespace probe
