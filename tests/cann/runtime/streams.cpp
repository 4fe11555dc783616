// Streams, events and captured graphs.
//
// A stream lags as far as it may: a task runs only when the host waits for it, when another stream
// that is waited for needs it, or when the stream is full. Each poll moves it on by one task. So a
// missing wait shows in every run, and a wait that can never end fails after a few seconds.
// While the device is stalled, a poll moves nothing.
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime.h"

namespace {
constexpr size_t kDepth = 2048;
constexpr auto kLongestWait = std::chrono::seconds(5);
constexpr auto kLongestWaitForPeer = std::chrono::seconds(200);
constexpr uint32_t kExternal = 0x20;  // ACL_EVENT_EXTERNAL

struct Task {
  std::function<int()> work;
  std::function<bool()> ready;  // It may move other streams on.
};
using Tasks = std::vector<std::shared_ptr<Task>>;  // A graph, or a task group in one.

struct Stream {
  int id;
  std::deque<std::shared_ptr<Task>> tasks;
  int failure = kOk;
  bool stepping = false;
  Tasks *capture = nullptr, *group = nullptr, *updated = nullptr;
  size_t updates = 0;
};

// One recording of an event.
struct Record {
  Stream* stream;
  Tasks* capture;
  bool reached = false;
  std::chrono::steady_clock::time_point time;
};

// An external event is a flag, which a wait reads when it runs. Others are read when it is queued.
struct Event {
  bool external, raised = false;
  std::shared_ptr<Record> last;
  std::deque<std::shared_ptr<Record>> pending;
};

using Lock = std::unique_lock<std::mutex>;
std::mutex& lock = *new std::mutex;
std::condition_variable& queued = *new std::condition_variable;
auto& streams = *new std::vector<Stream*>{new Stream{0}};
bool stalled = false, awaits_peer = false, finalized = false;

Stream& stream_of(void* handle) { return handle ? *(Stream*)handle : *streams[0]; }

// Runs the stream's first task, unless that waits for something that nobody has queued.
bool step(Stream& stream) {
  if (stream.stepping || stream.tasks.empty()) return false;
  std::shared_ptr<Task> task = stream.tasks.front();
  stream.stepping = true;
  bool ready = !task->ready || task->ready();
  stream.stepping = false;
  if (!ready) return false;
  stream.tasks.pop_front();
  cann_counters.pending--;
  int code = task->work ? task->work() : kOk;
  if (stream.failure == kOk) stream.failure = code;
  return true;
}

bool reach(Record& record) {
  while (!record.reached && step(*record.stream)) {}
  return record.reached;
}

void append(Stream& stream, std::shared_ptr<Task> task) {
  if (stream.capture) {
    stream.capture->push_back(task);
    if (stream.group) stream.group->push_back(task);
    return;
  }
  stream.tasks.push_back(task);
  cann_counters.pending++;
  if (stream.tasks.size() > kDepth) step(stream);
  queued.notify_all();
}

int append(Stream& stream, Task task) {
  append(stream, std::make_shared<Task>(task));
  return kOk;
}

int wait(Lock& held, Stream& stream, const std::function<bool()>& over) {
  if (stream.capture) return fail(kStreamCaptured, "a stream that is capturing was waited for");
  auto begun = std::chrono::steady_clock::now();
  while (!over()) {
    awaits_peer = false;
    if (step(stream)) continue;
    if (awaits_peer) {
      if (std::chrono::steady_clock::now() - begun > kLongestWaitForPeer)
        return fail(kWaitTimedOut, "deadlock: the stream waits for a rank that does not come");
      queued.wait_for(held, std::chrono::milliseconds(2));
    } else if (queued.wait_for(held, kLongestWait) == std::cv_status::timeout) {
      return fail(kWaitTimedOut, "deadlock: the stream waits for an event that nobody records");
    }
  }
  return std::exchange(stream.failure, kOk);
}

int drain(Lock& held, Stream& stream) {
  return wait(held, stream, [&] { return stream.tasks.empty(); });
}
}  // namespace

int enqueue(void* handle, std::function<int()> work) {
  Lock held(lock);
  Stream& stream = stream_of(handle);
  if (!stream.updated) return append(stream, Task{work});
  if (stream.updates == stream.updated->size())
    return fail(kInvalidParameter, "an update has more tasks than its task group");
  std::shared_ptr<Task> captured = (*stream.updated)[stream.updates++];
  return append(stream, Task{[=] { return captured->work = work, kOk; }});
}

bool is_recording(void* stream) {
  Lock held(lock);
  return stream_of(stream).capture || stream_of(stream).updated;
}

int enqueue_wait(void* stream, std::function<bool()> arrived) {
  Lock held(lock);
  return append(stream_of(stream), Task{{}, [=] { return !(awaits_peer = !arrived()); }});
}

void advance(void* stream, const std::function<bool()>& over) {
  Lock held(lock);
  while (!over() && step(stream_of(stream))) {}
  queued.notify_all();
}

int synchronize(void* stream) {
  Lock held(lock);
  cann_counters.waits++;
  return drain(held, stream_of(stream));
}

extern "C" {
void cann_stall(int on) {
  Lock held(lock);
  stalled = on;
}

int aclFinalize() { return finalized = true, kOk; }

int aclrtCreateStream(Stream** stream) {
  Lock held(lock);
  streams.push_back(*stream = new Stream{(int)streams.size()});
  return kOk;
}
int aclrtCreateStreamWithConfig(Stream** stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}
int aclrtStreamGetId(void* stream, int* id) { return *id = stream_of(stream).id, kOk; }
int aclrtSynchronizeStream(void* stream) { return synchronize(stream); }
int aclrtSynchronizeStreamWithTimeout(void* stream, int) { return synchronize(stream); }

int aclrtSynchronizeDevice() {
  Lock held(lock);
  cann_counters.waits++;
  int first = kOk;
  for (size_t index = 0; index < streams.size(); index++) {
    int code = drain(held, *streams[index]);
    if (first == kOk) first = code;
  }
  return first;
}
int aclrtSynchronizeDeviceWithTimeout(int) { return aclrtSynchronizeDevice(); }

int aclrtStreamQuery(void* stream, int* busy) {
  Lock held(lock);
  *busy = !stream_of(stream).tasks.empty();
  if (!stalled) step(stream_of(stream));
  return kOk;
}

int aclrtCreateEventWithFlag(Event** event, uint32_t flags) {
  *event = new Event{(flags & kExternal) != 0};  // Queued tasks may outlive it, so it is kept.
  return kOk;
}
int aclrtCreateEventExWithFlag(Event** event, uint32_t flags) {
  return aclrtCreateEventWithFlag(event, flags);
}

int aclrtRecordEvent(Event* event, void* handle) {
  Lock held(lock);
  Stream& stream = stream_of(handle);
  auto record = event->last = std::make_shared<Record>(Record{&stream, stream.capture});
  if (event->external && !stream.capture) event->pending.push_back(record);
  return append(stream, Task{[=] {
    record->time = std::chrono::steady_clock::now();
    record->reached = event->raised = true;
    while (!event->pending.empty() && event->pending.front()->reached) event->pending.pop_front();
    return kOk;
  }});
}

int aclrtResetEvent(Event* event, void* stream) {
  Lock held(lock);
  return append(stream_of(stream), Task{[=] { return event->raised = false, kOk; }});
}

int aclrtStreamWaitEvent(void* handle, Event* event) {
  Lock held(lock);
  Stream& stream = stream_of(handle);
  if (event->external) {
    return append(stream, Task{{}, [=] {
      if (!event->raised && !event->pending.empty()) reach(*std::shared_ptr(event->pending[0]));
      return event->raised;
    }});
  }
  std::shared_ptr<Record> record = event->last;
  if (!record) return kOk;
  if (!record->capture) return append(stream, Task{{}, [=] { return reach(*record); }});
  // The stream joins the capture. A graph runs its tasks in the order in which they were queued.
  if (record->capture == record->stream->capture) stream.capture = record->capture;
  return kOk;
}

// Where CANN has these two, torch_npu makes an external event of a word in the device's memory.
static Event* event_at(void* address) {
  static auto& events = *new std::map<void*, Event>;
  Lock held(lock);
  return &events.try_emplace(address, Event{true}).first->second;
}
int aclrtValueWrite(void* address, uint64_t value, uint32_t, void* stream) {
  return (value ? aclrtRecordEvent : aclrtResetEvent)(event_at(address), stream);
}
int aclrtValueWait(void* address, uint64_t, uint32_t, void* stream) {
  return aclrtStreamWaitEvent(stream, event_at(address));
}

int aclrtSynchronizeEvent(Event* event) {
  Lock held(lock);
  cann_counters.waits++;
  std::shared_ptr<Record> record = event->last;
  if (!record || record->capture) return kOk;
  return wait(held, *record->stream, [&] { return record->reached; });
}

// A kernel's failure is told only once, by a wait or by this.
int aclrtQueryEventStatus(Event* event, int* complete) {
  Lock held(lock);
  if (finalized) std::abort();  // The event is gone.
  cann_counters.queries++;
  std::shared_ptr<Record> record = event->last;
  *complete = !record || record->reached || record->capture;
  if (!record) return kOk;
  for (Stream* stream : streams) {
    if (stream->capture && !record->capture)
      return fail(kStreamCaptured, "an event was queried while a stream is capturing");
  }
  if (!*complete && !stalled) step(*record->stream);
  return std::exchange(record->stream->failure, kOk);
}
int aclrtQueryEventWaitStatus(Event* event, int* waiting) {
  int code = aclrtQueryEventStatus(event, waiting);
  return *waiting = !*waiting, code;
}

int aclrtEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  Lock held(lock);
  if (!start->last || !end->last) return fail(kInvalidParameter, "an event was not recorded");
  using Milliseconds = std::chrono::duration<float, std::milli>;
  *milliseconds = Milliseconds(end->last->time - start->last->time).count();
  return kOk;
}

int aclmdlRICaptureBegin(void* stream, int) {
  Lock held(lock);
  stream_of(stream).capture = new Tasks;
  return kOk;
}
int aclmdlRICaptureGetInfo(void* stream, int* capturing, Tasks** graph) {
  Lock held(lock);
  *capturing = stream_of(stream).capture != nullptr;
  if (graph) *graph = stream_of(stream).capture;
  return kOk;
}
int aclmdlRICaptureEnd(void* handle, Tasks** graph) {
  Lock held(lock);
  *graph = stream_of(handle).capture;
  for (Stream* stream : streams) {
    if (stream->capture == *graph) stream->capture = nullptr;
  }
  return kOk;
}
int aclmdlRIGetId(Tasks* graph, uint32_t* id) { return *id = (uintptr_t)graph >> 4, kOk; }
int aclmdlRIExecuteAsync(Tasks* graph, void* stream) {
  Lock held(lock);
  for (auto& task : *graph) append(stream_of(stream), task);
  return kOk;
}

int aclmdlRICaptureTaskGrpBegin(void* stream) {
  Lock held(lock);
  stream_of(stream).group = new Tasks;
  return kOk;
}
int aclmdlRICaptureTaskGrpEnd(void* stream, Tasks** group) {
  Lock held(lock);
  *group = std::exchange(stream_of(stream).group, nullptr);
  return kOk;
}
// Until the update ends, a launch runs nothing: it replaces the group's next task.
int aclmdlRICaptureTaskUpdateBegin(void* stream, Tasks* group) {
  Lock held(lock);
  stream_of(stream).updated = group, stream_of(stream).updates = 0;
  return kOk;
}
int aclmdlRICaptureTaskUpdateEnd(void* stream) {
  Lock held(lock);
  stream_of(stream).updated = nullptr;
  return kOk;
}
}
