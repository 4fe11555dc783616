// What the parts of the stand-in's libascendcl.so share.
#pragma once
#include <cstdint>
#include <functional>
#include <string>

// CANN's own codes.
constexpr int kOk = 0, kInvalidParameter = 100000, kNoContext = 107002, kStreamCaptured = 107027,
              kOutOfMemory = 207001, kKernelFailed = 507015, kWaitTimedOut = 507046;

// Keeps `message` for aclGetRecentErrMsg, and returns `code`.
int fail(int code, const std::string& message);

// The file that holds device memory and pinned memory.
int memory_file();
// Where `address` lies in that file, or -1.
int64_t file_offset(const void* address);

// Puts `work` at the end of a stream. It returns a code, which the next wait for the stream gives.
int enqueue(void* stream, std::function<int()> work);
int synchronize(void* stream);
// Whether what is put on a stream now goes into a graph, by its capture or its update.
bool is_recording(void* stream);
// Has a stream stand still until another process has done something, for which `arrived` is polled.
int enqueue_wait(void* stream, std::function<bool()> arrived);
// Runs a stream until `over`, or until it stands still. It is no wait of the host's.
void advance(void* stream, const std::function<bool()>& over);

// What tests/cann/control.py reads.
struct Counters {
  int64_t kernels, waits, pending, downloads, pinned_downloads, longest_download, download_target;
  int64_t blocking_copies, pinned_allocations, queries;
};
extern "C" Counters cann_counters;
extern bool saturates;
extern "C" const char* aclrtGetSocName();
