#include "hook_loader.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/stat.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

namespace {

constexpr char kBegin[] = "MS_DbgOnStepBegin";
constexpr char kEnd[] = "MS_DbgOnStepEnd";
constexpr uint32_t kKernelNames = 0;     // Points to a std::vector<std::string>.
constexpr uint32_t kKernelByKernel = 1;  // Points to a bool.

using Refusal = std::runtime_error;
using BeginHook = void (*)(uint32_t, int32_t, std::map<uint32_t, void*>);
using EndHook = void (*)();

struct Tool {
  // A hook's caller holds a copy, so a hook that unloads its own library can still return.
  std::shared_ptr<void> library;
  void* begin = nullptr;
  void* end = nullptr;
};

struct Loader {
  std::recursive_mutex mutex;  // Held during a hook too, since a tool need not be thread-safe.
  Tool tool;
};

// Never destroyed: a thread may be in a hook while the process exits.
Loader& loader() {
  static Loader* const instance = new Loader;
  return *instance;
}

std::string last_error() { return std::generic_category().message(errno); }

// dlopen maps a library that was cut short, and the process then dies of SIGBUS.
bool is_truncated(const char* path, uint64_t size) {
  const std::shared_ptr<FILE> file(std::fopen(path, "rbe"), [](FILE* f) { f && std::fclose(f); });
  ElfW(Ehdr) head;
  if (!file || std::fread(&head, sizeof head, 1, file.get()) != 1) return false;
  if (std::memcmp(head.e_ident, ELFMAG, SELFMAG) || head.e_phentsize != sizeof(ElfW(Phdr))) {
    return false;  // dlopen says what it is not.
  }
  if (std::fseek(file.get(), static_cast<long>(head.e_phoff), SEEK_SET)) return true;
  for (int i = 0; i < head.e_phnum; ++i) {
    ElfW(Phdr) segment;
    if (std::fread(&segment, sizeof segment, 1, file.get()) != 1) return true;
    if (segment.p_offset > size || segment.p_filesz > size - segment.p_offset) return true;
  }
  return false;
}

bool ends_in_so(const std::string& name) {
  return name.size() >= 3 && !name.compare(name.size() - 3, 3, ".so");
}

// The result is absolute, since dlopen would search the system's folders for a bare name.
std::string vetted(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status)) {
    throw Refusal(errno == ENOENT ? "the file does not exist" : last_error());
  }
  if (!S_ISREG(status.st_mode)) throw Refusal("it is not a regular file");
  char absolute[PATH_MAX];
  if (!realpath(path.c_str(), absolute)) throw Refusal(last_error());
  // Either will do: an install often links tool.so to tool.so.1.
  if (!ends_in_so(path) && !ends_in_so(absolute)) throw Refusal("its name does not end in .so");
  if (is_truncated(absolute, status.st_size)) throw Refusal("it is truncated; copy it again");
  return absolute;
}

void* symbol(void* library, const char* name) {
  if (void* found = dlsym(library, name)) return found;
  throw Refusal(std::string("it lacks the symbol ") + name + "; export it as extern \"C\"");
}

Tool open_tool(const char* path) {
  // With RTLD_LAZY, a symbol that the tool needs and cannot find would end the job in mid-step.
  void* handle = dlopen(vetted(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) {
    const char* cause = dlerror();
    throw Refusal(std::string("it cannot be loaded: ") + (cause ? cause : "no reason is given"));
  }
  Tool tool;
  tool.library.reset(handle, dlclose);
  tool.begin = symbol(handle, kBegin);
  tool.end = symbol(handle, kEnd);
  return tool;
}

// Runs `action` under the lock. No exception may reach the caller, which is not C++.
template <class Action>
const char* locked(Action action) {
  static thread_local char reason[1024];
  const std::lock_guard<std::recursive_mutex> lock(loader().mutex);
  const Tool held = loader().tool;  // What a hook throws may need its library to be destroyed.
  try {
    action(held);
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(reason, sizeof reason, "%s", error.what());
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {  // The thread is exiting, which must not be stopped.
    throw;
#endif
  } catch (...) {
    std::snprintf(reason, sizeof reason, "it threw an exception");
  }
  return reason;
}

void require(const Tool& tool) {
  if (!tool.library) throw Refusal("no library is loaded");
}

}  // namespace

const char* probe_hooks_load(const char* path) {
  return locked([&](const Tool& tool) {
    if (tool.library) throw Refusal("a library is already loaded; unload it first");
    loader().tool = open_tool(path ? path : "");
  });
}

const char* probe_hooks_unload() {
  return locked([](const Tool& tool) {
    require(tool);
    loader().tool = Tool();
  });
}

void* probe_hooks_find(const char* name) {
  void* found = nullptr;
  locked([&](const Tool& tool) {
    if (name && !std::strcmp(name, kBegin)) found = tool.begin;
    if (name && !std::strcmp(name, kEnd)) found = tool.end;
  });
  return found;
}

const char* probe_hooks_step_begin(uint32_t device, int32_t step, const char* const* kernels,
                                   size_t kernel_count, bool kernel_by_kernel) {
  return locked([&](const Tool& tool) {
    require(tool);
    std::vector<std::string> names(kernels, kernels + kernel_count);
    reinterpret_cast<BeginHook>(tool.begin)(
        device, step, {{kKernelNames, &names}, {kKernelByKernel, &kernel_by_kernel}});
  });
}

const char* probe_hooks_step_end() {
  return locked([](const Tool& tool) {
    require(tool);
    reinterpret_cast<EndHook>(tool.end)();
  });
}
