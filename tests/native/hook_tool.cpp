// A tool's library, which appends what it is told to the file that HOOK_LOG names.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
extern "C" void defined_nowhere();

static int calls = 0;  // Unguarded: the loader lets in one thread at a time.

static void note(const std::string& line) {
  ++calls;
  const char* path = std::getenv("HOOK_LOG");
  if (FILE* file = path ? std::fopen(path, "a") : nullptr) {
    std::fprintf(file, "%d %s\n", calls, line.c_str());
    std::fclose(file);
  }
}

extern "C" void MS_DbgOnStepBegin(uint32_t device, int32_t step, std::map<uint32_t, void*> extras) {
  if (step == -1) throw std::runtime_error("the tool gave up");
  if (step == -2) throw 7;
#ifdef UNRESOLVED
  defined_nowhere();
#endif
  std::string line = "begin " + std::to_string(device) + " " + std::to_string(step);
  line += *static_cast<bool*>(extras.at(1)) ? " kbyk" : " graph";
  for (const auto& name : *static_cast<std::vector<std::string>*>(extras.at(0))) line += " " + name;
  note(line);
}

#ifndef WITHOUT_END
extern "C" void MS_DbgOnStepEnd() { note("end"); }
#endif
