// Device memory and pinned memory. Both lie in one file, which the device's process maps too.
//
// A device address lies in a window that cannot be read, so the host crashes if it follows one.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "runtime.h"

namespace {
constexpr size_t kAddresses = 1ull << 38, kCapacity = 16ull << 30, kPage = 1 << 16;
constexpr int kHost = 0, kDevice = 1, kUnregistered = 2;  // aclrtMemLocationType

struct Memory {
  int file = syscall(SYS_memfd_create, "cann", MFD_CLOEXEC);
  int sized = ftruncate(file, kAddresses);
  char* mapped = (char*)mmap(0, kAddresses, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  char* window = (char*)mmap(0, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  std::mutex lock;
  std::map<size_t, size_t> blocks;
  size_t next = kPage, used = 0;
};

Memory& memory() {
  static Memory* only = new Memory;
  return *only;
}

bool within(const void* address, const char* start) {
  return (uintptr_t)address - (uintptr_t)start < kAddresses;
}

int location(const void* address) {
  if (within(address, memory().window)) return kDevice;
  return within(address, memory().mapped) ? kHost : kUnregistered;
}

char* reachable(const void* address) {
  return location(address) == kDevice ? memory().mapped + file_offset(address) : (char*)address;
}

int allocate(void** address, size_t size, char* start) {
  Memory& all = memory();
  std::lock_guard held(all.lock);
  size = (size + kPage) / kPage * kPage;
  if (all.used + size > kCapacity || all.next + size > kAddresses) return kOutOfMemory;
  memset(all.mapped + all.next, 0xff, size);  // NaN, so that reading what nobody wrote shows.
  *address = start + all.next;
  all.blocks[all.next] = size;
  all.next += size, all.used += size;
  return kOk;
}

void count_download(void* to, const void* from, size_t size) {
  if (location(from) != kDevice || location(to) == kDevice) return;
  cann_counters.downloads++;
  cann_counters.pinned_downloads += location(to) == kHost;
  cann_counters.longest_download = std::max<int64_t>(cann_counters.longest_download, size);
  cann_counters.download_target = (intptr_t)to;
}

int copy(void* to, size_t room, const void* from, size_t size) {
  if (size > room) return fail(kInvalidParameter, "the copy is longer than its destination");
  count_download(to, from, size);
  memmove(reachable(to), reachable(from), size);
  return kOk;
}
}  // namespace

int memory_file() { return memory().file; }

int64_t file_offset(const void* address) {
  int place = location(address);
  if (place == kUnregistered) return -1;
  return (const char*)address - (place == kDevice ? memory().window : memory().mapped);
}

extern "C" {
int aclrtMalloc(void** at, size_t size, int) { return allocate(at, size, memory().window); }
int aclrtMallocAlign32(void** at, size_t size, int) { return aclrtMalloc(at, size, 0); }
int aclrtMallocHost(void** at, size_t size) {
  cann_counters.pinned_allocations++;
  return allocate(at, size, memory().mapped);
}
int aclrtMallocHostWithCfg(void** at, size_t size, void*) { return aclrtMallocHost(at, size); }

int aclrtFree(void* at) {
  Memory& all = memory();
  std::lock_guard held(all.lock);
  auto block = all.blocks.find(file_offset(at));
  if (block == all.blocks.end()) return fail(kInvalidParameter, "it was not allocated");
  fallocate(all.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block->first, block->second);
  all.used -= block->second;
  all.blocks.erase(block);
  return kOk;
}
int aclrtFreeHost(void* at) { return aclrtFree(at); }

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  *total = kCapacity, *free = kCapacity - memory().used;
  return kOk;
}

int aclrtHostRegister(void* host, uint64_t, int, void** on_device) {
  if (location(host) != kHost) return fail(kInvalidParameter, "only pinned memory is registered");
  *on_device = memory().window + file_offset(host);
  return kOk;
}
int aclrtHostUnregister(void*) { return kOk; }

int aclrtPointerGetAttributes(const void* address, uint32_t* attributes) {
  attributes[0] = 0, attributes[1] = location(address), attributes[2] = kPage;
  return kOk;
}

// As CANN's, these two wait for no stream.
int aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int) {
  cann_counters.blocking_copies++;
  return copy(to, room, from, size);
}
int aclrtMemset(void* to, size_t, int value, size_t size) {
  memset(reachable(to), value, size);
  return kOk;
}

// A copy from or to memory that is not pinned is over when the call returns.
int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int, void* stream) {
  int code = enqueue(stream, [=] { return copy(to, room, from, size); });
  bool pageable = location(to) == kUnregistered || location(from) == kUnregistered;
  return code == kOk && pageable ? synchronize(stream) : code;
}
int aclrtMemcpyAsyncWithCondition(void* to, size_t room, const void* from, size_t size, int kind,
                                  void* stream) {
  return aclrtMemcpyAsync(to, room, from, size, kind, stream);
}
int aclrtMemsetAsync(void* to, size_t room, int value, size_t size, void* stream) {
  return enqueue(stream, [=] { return aclrtMemset(to, room, value, size); });
}
}
