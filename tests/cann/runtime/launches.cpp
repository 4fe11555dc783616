// The arguments of kernels, and their way to the device's process (tests/cann/device.py).
//
// A launch is one line of JSON. The answer is a line too: "ok", with a handle and a shape if the
// kernel has resized an output, or else the reason for a failure.
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "runtime.h"

namespace {
using std::string;
using Shape = std::vector<int64_t>;

struct Handle {
  string json;
  std::vector<Handle*> owned;
};
struct Description {
  int dtype;
  Shape shape, storage_shape;
  int format;
  bool on_host = false;
};
struct Buffer {
  void* data;
  size_t size;
};

std::mutex& lock = *new std::mutex;
string& faults = *new string(getenv("CANN_FAULT") ? getenv("CANN_FAULT") : "");
auto& resized = *new std::map<uintptr_t, Shape>;

string json(bool value) { return value ? "true" : "false"; }
string json(int64_t value) { return std::to_string(value); }
string json(int value) { return std::to_string(value); }
string json(const char* text) { return text ? '"' + string(text) + '"' : "null"; }
string json(const string& ready) { return ready; }
string json(Handle* handle) { return handle ? handle->json : "null"; }
string json(double value) {
  if (!std::isfinite(value)) return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
  char text[32];
  snprintf(text, sizeof text, "%.17e", value);
  return text;
}

template <class Item>
string list(const Item* items, size_t count) {
  string text = "[";
  for (size_t index = 0; index < count; index++) text += (index ? "," : "") + json(items[index]);
  return text + "]";
}
template <class Item>
string json(const std::vector<Item>& items) { return list(items.data(), items.size()); }

string hex(const void* data, size_t size) {
  string text;
  for (size_t index = 0; index < size; index++) {
    for (int shift : {4, 0}) text += "0123456789abcdef"[((uint8_t*)data)[index] >> shift & 15];
  }
  return json(text.c_str());
}

// The process is nobody's child and has none of the job's environment, so the job cannot tell.
FILE* start_device() {
  int ends[2];
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  int copies[] = {fcntl(ends[1], F_DUPFD_CLOEXEC, 10), fcntl(memory_file(), F_DUPFD_CLOEXEC, 10)};
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, copies[0], 3);
  posix_spawn_file_actions_adddup2(&files, copies[1], 4);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  const char* script = "cd \"$1\" && exec \"$0\" -Bm tests.cann.device >/dev/null 2>&3 &";
  const char* command[] = {"/bin/sh", "-c", script, getenv("CANN_PYTHON"), getenv("CANN_PROJECT"), 0};
  const char* environment[] = {"OMP_NUM_THREADS=1", nullptr};
  pid_t shell;
  if (!posix_spawn(&shell, command[0], &files, &attributes, (char**)command, (char**)environment))
    waitpid(shell, nullptr, 0);
  for (int file : {ends[1], copies[0], copies[1]}) close(file);
  return fdopen(ends[0], "r");
}

int run(const string& request) {
  static FILE* device = start_device();
  for (size_t sent = 0; sent < request.size();) {
    ssize_t count = send(fileno(device), &request[sent], request.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) break;
    sent += std::max<ssize_t>(count, 0);
  }
  string answer;
  for (int next; (next = fgetc(device)) != '\n';) {
    if (next != EOF) answer += next;
    else if (feof(device) || errno != EINTR) return fail(kKernelFailed, "the device has ended");
  }
  if (answer.rfind("ok", 0)) return fail(kKernelFailed, answer);
  std::istringstream rest(answer.substr(2));
  if (uintptr_t handle; rest >> handle) {
    std::lock_guard held(lock);
    Shape& shape = resized[handle] = {};
    for (int64_t size; rest >> size;) shape.push_back(size);
  }
  return kOk;
}

string request(const char* name, const string& fields) {
  std::lock_guard held(lock);
  return "{\"name\":" + json(name) + ",\"chip\":" + json(aclrtGetSocName()) + ",\"saturates\":" +
         json(saturates) + ",\"faults\":" + json(faults.c_str()) + "," + fields + "}\n";
}

// A fault that begins with this names no kernel, unless the launch goes into a graph.
constexpr char kInReplays[] = "replayed/";

int launch(string request, void* stream) {
  cann_counters.kernels++;
  for (size_t at; (at = request.find(kInReplays)) != string::npos && is_recording(stream);)
    request.erase(at, strlen(kInReplays));
  return enqueue(stream, [=] { return run(request); });
}

string tensor(const void* data, int dtype, const Shape& shape, const Shape& strides, int64_t offset,
              int format, const Shape& storage_shape, const void* handle) {
  return "{\"tensor\":" + json(std::vector{json(file_offset(data)), json(dtype), json(shape),
      json(strides), json(offset), json(format), json(storage_shape), json((int64_t)handle)}) + "}";
}

string operands(int count, Description** descriptions, Buffer** buffers) {
  std::vector<string> items;
  for (int index = 0; index < count; index++) {
    auto& [dtype, shape, storage_shape, format, on_host] = *descriptions[index];
    auto [data, size] = *buffers[index];
    Shape strides(shape.size(), 1);
    for (int axis = (int)shape.size() - 1; axis > 0; axis--)
      strides[axis - 1] = strides[axis] * shape[axis];
    if (dtype < 0) items.push_back("null");
    else if (!on_host) items.push_back(tensor(data, dtype, shape, strides, 0, format, storage_shape, 0));
    else items.push_back("{\"constant\":[" + json(dtype) + "," + json(shape) + "," + hex(data, size) + "]}");
  }
  return json(items);
}

int set(std::vector<string>* attributes, const char* name, const string& value) {
  attributes->push_back("[" + json(name) + "," + value + "]");
  return kOk;
}

int destroy(Handle* handle) {
  for (Handle* item : handle ? handle->owned : std::vector<Handle*>{}) destroy(item);
  delete handle;
  return kOk;
}
}  // namespace

extern "C" {
void cann_plant(const char* names) {
  std::lock_guard held(lock);
  faults = names;
}

// The two halves of each aclnn kernel in libopapi.so. `types` has a letter for each argument.
int cann_prepare(const char* name, uint64_t* workspace, string** executor, const char* types, ...) {
  std::vector<string> items;
  va_list arguments;
  va_start(arguments, types);
  for (; *types; types++) {
    switch (*types) {
      case 'h': items.push_back(json(va_arg(arguments, Handle*))); break;
      case 'l': items.push_back(json(va_arg(arguments, int64_t))); break;
      case 'i': items.push_back(json(va_arg(arguments, int))); break;
      case 'b': items.push_back(json(va_arg(arguments, int) != 0)); break;
      case 'd': items.push_back(json(va_arg(arguments, double))); break;
      case 's': items.push_back(json(va_arg(arguments, const char*))); break;
    }
  }
  va_end(arguments);
  *workspace = 0;
  *executor = new string(request(name, "\"arguments\":" + json(items)));
  return kOk;
}
int cann_launch(string* executor, void* stream) {
  int code = launch(*executor, stream);
  delete executor;
  return code;
}
int aclDestroyAclOpExecutor(string* executor) { return delete executor, kOk; }

Handle* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, const int64_t* strides,
                        int64_t offset, int format, const int64_t* storage, uint64_t storage_rank,
                        void* data) {
  auto handle = new Handle;
  handle->json = tensor(data, dtype, {shape, shape + rank}, {strides, strides + rank}, offset,
                        format, {storage, storage + storage_rank}, handle);
  return handle;
}
Handle* aclCreateScalar(void* value, int dtype) {
  static const std::map<int, int> sizes{{0, 4}, {1, 2}, {2, 1}, {3, 4}, {4, 1}, {6, 2}, {12, 1},
                                        {17, 16}, {27, 2}};
  size_t size = sizes.count(dtype) ? sizes.at(dtype) : 8;
  return new Handle{"{\"scalar\":[" + json(dtype) + "," + hex(value, size) + "]}"};
}
Handle* aclCreateIntArray(const int64_t* items, uint64_t size) { return new Handle{list(items, size)}; }
Handle* aclCreateFloatArray(const float* items, uint64_t size) { return new Handle{list(items, size)}; }
Handle* aclCreateBoolArray(const bool* items, uint64_t size) { return new Handle{list(items, size)}; }
Handle* aclCreateTensorList(Handle** items, uint64_t size) {
  return new Handle{list(items, size), {items, items + size}};
}
Handle* aclCreateScalarList(Handle** items, uint64_t size) { return aclCreateTensorList(items, size); }
int aclDestroyTensor(Handle* handle) { return destroy(handle); }
int aclDestroyScalar(Handle* handle) { return destroy(handle); }
int aclDestroyIntArray(Handle* handle) { return destroy(handle); }
int aclDestroyFloatArray(Handle* handle) { return destroy(handle); }
int aclDestroyBoolArray(Handle* handle) { return destroy(handle); }
int aclDestroyTensorList(Handle* handle) { return destroy(handle); }
int aclDestroyScalarList(Handle* handle) { return destroy(handle); }

int aclGetViewShape(Handle* handle, int64_t** sizes, uint64_t* rank) {
  std::lock_guard held(lock);
  auto found = resized.extract((uintptr_t)handle);
  if (!found) return fail(kInvalidParameter, "no kernel has resized that tensor");
  *sizes = new int64_t[*rank = found.mapped().size()];
  std::copy_n(found.mapped().begin(), *rank, *sizes);
  return kOk;
}

// The older aclop interface.
Description* aclCreateTensorDesc(int dtype, int rank, const int64_t* shape, int format) {
  return new Description{dtype, {shape, shape + rank}, {shape, shape + rank}, format};
}
int aclSetTensorFormat(Description* of, int format) { return of->format = format, kOk; }
int aclSetTensorShape(Description* of, int rank, const int64_t* shape) {
  return of->storage_shape = {shape, shape + rank}, kOk;
}
int aclSetTensorPlaceMent(Description* of, int place) { return of->on_host = place != 0, kOk; }
void aclDestroyTensorDesc(Description* description) { delete description; }
Buffer* aclCreateDataBuffer(void* data, size_t size) { return new Buffer{data, size}; }
int aclDestroyDataBuffer(Buffer* buffer) { return delete buffer, kOk; }

using Attributes = std::vector<string>;
using Name = const char*;
Attributes* aclopCreateAttr() { return new Attributes; }
void aclopDestroyAttr(Attributes* all) { delete all; }
int aclopSetAttrBool(Attributes* all, Name name, bool value) { return set(all, name, json(value)); }
int aclopSetAttrInt(Attributes* all, Name name, int64_t value) { return set(all, name, json(value)); }
int aclopSetAttrFloat(Attributes* all, Name name, float value) { return set(all, name, json(value)); }
int aclopSetAttrString(Attributes* all, Name name, Name value) { return set(all, name, json(value)); }
int aclopSetAttrDataType(Attributes* all, Name name, int value) { return set(all, name, json(value)); }
int aclopSetAttrListBool(Attributes* all, Name name, int count, const bool* values) {
  return set(all, name, list(values, count));
}
int aclopSetAttrListInt(Attributes* all, Name name, int count, const int64_t* values) {
  return set(all, name, list(values, count));
}
int aclopSetAttrListFloat(Attributes* all, Name name, int count, const float* values) {
  return set(all, name, list(values, count));
}

int aclopCompileAndExecute(Name name, int inputs, Description** input_descriptions,
                           Buffer** input_buffers, int outputs, Description** output_descriptions,
                           Buffer** output_buffers, Attributes* attributes, int, int, Name,
                           void* stream) {
  string fields = "\"inputs\":" + operands(inputs, input_descriptions, input_buffers) +
                  ",\"outputs\":" + operands(outputs, output_descriptions, output_buffers) +
                  ",\"attributes\":" + json(attributes ? *attributes : Attributes{});
  return launch(request(name, fields), stream);
}
}
