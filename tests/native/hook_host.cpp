// Drives the hook loader from four threads, for the sanitizers: hook_host GOOD.so BAD...
#include <atomic>
#include <cassert>
#include <cstdio>
#include <thread>
#include <vector>

#include "../../native/hook_loader.h"

int main(int count, char** paths) {
  for (int i = 2; i < count; ++i) assert(probe_hooks_load(paths[i]));
  assert(probe_hooks_load(nullptr) && !probe_hooks_find(nullptr));

  std::atomic<int> loads(0), unloads(0), hooks(0);
  std::vector<std::thread> threads;
  for (uint32_t device = 0; device < 4; ++device) {
    threads.emplace_back([&, device] {
      const char* kernels[] = {"MatMul", "Add"};
      for (int step = 0; step < 200; ++step) {
        loads += !probe_hooks_load(paths[1]);
        hooks += !probe_hooks_step_begin(device, step, kernels, 2, true);
        assert(probe_hooks_step_begin(device, -1 - step % 2, nullptr, 0, false));
        probe_hooks_find("MS_DbgOnStepEnd");
        hooks += !probe_hooks_step_end();
        if (step % 8 == 7) unloads += !probe_hooks_unload();
      }
    });
  }
  for (auto& thread : threads) thread.join();
  assert(loads == unloads && hooks > 0);
  std::puts("done");
}
