// Loads a tool's library of MindSpore step hooks, and calls them. Every function is thread-safe.
//
// A function that can fail returns null, or else the reason, which lasts until the same thread's
// next call. probe_agent/mindspore/hooks/step_library.py is the binding.
#pragma once

#include <cstddef>
#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

// The process has one tool at a time, so a second load is refused.
const char* probe_hooks_load(const char* path);

// Waits for a hook that another thread is in.
const char* probe_hooks_unload();

// Returns null for any name but the two hooks', and while nothing is loaded.
void* probe_hooks_find(const char* name);

const char* probe_hooks_step_begin(uint32_t device, int32_t step, const char* const* kernels,
                                   size_t kernel_count, bool kernel_by_kernel);
const char* probe_hooks_step_end();
}
#pragma GCC visibility pop
