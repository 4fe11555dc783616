// HCCL's library, and the aclnn kernels that communicate, for ranks that share a host.
//
// A communicator is a folder. Each call is an exchange of three tasks on the caller's stream: one
// writes a file for each member, one waits for each member's file, and one computes the result
// (tests/cann/kernels/hccl.py). As in HCCL, a call returns at once, and a send ends only when its
// receive has begun. A stream that lags is moved on to an exchange once a peer has reached it.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include "runtime.h"

using Handle = void*;
extern "C" {
int cann_prepare(const char*, uint64_t*, void**, const char*, ...), cann_launch(void*, void*);
Handle aclCreateTensor(const int64_t*, uint64_t, int, const int64_t*, int64_t, int, const int64_t*,
                       uint64_t, const void*);
Handle aclCreateTensorList(const Handle*, uint64_t);
int aclDestroyTensorList(Handle);
}

namespace {
using std::string, std::to_string;
using Handles = std::vector<Handle>;
using Counts = const uint64_t*;

constexpr int kNotFound = 6, kTimedOut = 9;  // HcclResult
constexpr int kCapabilities = 12, kNameInConfig = 32, kNameLength = 128, kND = 2;
constexpr auto kPoll = std::chrono::milliseconds(2);
constexpr auto kConnectTimeout = std::chrono::seconds(120);

// By HcclDataType: its size, and its aclDataType as it is added and as it is moved. A 16-bit float
// moves as an integer, which keeps the bits of a NaN.
constexpr struct {
  int size, added, moved;
} kTypes[] = {{1, 2, 2}, {2, 6, 6}, {4, 3, 3}, {2, 1, 7},  {4, 0, 0},   {8, 9, 9},
              {8, 10, 10}, {1, 4, 4}, {2, 7, 7}, {4, 8, 8}, {8, 11, 11}, {2, 27, 7}};

struct Communicator {
  string folder, name;
  int rank, size;
  std::map<string, int> begun;  // Exchanges, by their series.

  std::vector<int> everyone() const {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }
  string file(const string& exchange, int from, int to) const {
    return folder + "/" + exchange + "." + to_string(from) + "." + to_string(to);
  }
};

struct Exchange {
  std::vector<string> awaited;  // The peers' files.
  void *post, *finish, *stream;  // Two executors.
  bool posted = false;
};
using Exchanges = std::vector<std::shared_ptr<Exchange>>;

std::mutex& lock = *new std::mutex;
std::condition_variable& launched = *new std::condition_variable;
auto& communicators = *new std::map<string, Communicator*>;
auto& unposted = *new std::list<std::shared_ptr<Exchange>>;
thread_local Exchanges grouped;
thread_local int group_depth = 0;

bool exists(const string& file) { return access(file.c_str(), F_OK) == 0; }

void serve_peers() {
  for (;; std::this_thread::sleep_for(kPoll)) {
    std::unique_lock held(lock);
    launched.wait(held, [] { return !unposted.empty(); });
    auto waiting = unposted;
    held.unlock();
    for (auto& exchange : waiting) {
      if (std::any_of(exchange->awaited.begin(), exchange->awaited.end(), exists))
        advance(exchange->stream, [&] { return exchange->posted; });
    }
  }
}

// All are posted before any is waited for.
int launch(const Exchanges& exchanges) {
  static bool serving = (std::thread(serve_peers).detach(), true);
  for (auto exchange : exchanges) {
    {
      std::lock_guard held(lock);
      unposted.push_back(exchange);
      launched.notify_all();
    }
    cann_launch(exchange->post, exchange->stream);
    enqueue(exchange->stream, [=] {
      std::lock_guard held(lock);
      unposted.remove(exchange);
      return exchange->posted = true, kOk;
    });
  }
  for (auto exchange : exchanges) {
    enqueue_wait(exchange->stream, [=] {
      return std::all_of(exchange->awaited.begin(), exchange->awaited.end(), exists);
    });
    cann_launch(exchange->finish, exchange->stream);
  }
  return kOk;
}

Handle list(const Handles& items) { return aclCreateTensorList(items.data(), items.size()); }

// `sent` is a list with an item for each of the `members`. A kernel has at most three `outputs`.
Exchange* prepare(const char* kernel, Communicator& comm, const string& series,
                  const std::vector<int>& members, Handle sent, int64_t option, Handles outputs) {
  std::unique_lock held(lock);
  string name = series + "-" + to_string(comm.begun[series]++), place = to_string(comm.rank);
  held.unlock();
  auto exchange = new Exchange;
  for (int member : members) {
    place += "," + to_string(member);
    if (member != comm.rank) exchange->awaited.push_back(comm.file(name, member, comm.rank));
  }
  place += " " + comm.folder + "/" + name;
  uint64_t workspace;
  outputs.resize(3);
  cann_prepare("HcclPost", &workspace, &exchange->post, "sh", place.c_str(), sent);
  cann_prepare(kernel, &workspace, &exchange->finish, "slhhh", place.c_str(), option, outputs[0],
               outputs[1], outputs[2]);
  return exchange;
}

int start(void* prepared, void* stream) {
  std::shared_ptr<Exchange> exchange((Exchange*)prepared);
  exchange->stream = stream;
  if (!group_depth) return launch({exchange});
  return grouped.push_back(exchange), kOk;
}

Handle part(const void* data, int type, int64_t first, int64_t count, bool added = false) {
  int64_t step = 1;
  return aclCreateTensor(&count, 1, added ? kTypes[type].added : kTypes[type].moved, &step, 0, kND,
                         &count, 1, (const char*)data + first * kTypes[type].size);
}

// What goes to a rank, or where what comes from it is put.
using ByRank = std::function<Handle(int)>;

ByRank whole(const void* data, int type, int64_t count, bool added = false) {
  return [=](int) { return part(data, type, 0, count, added); };
}
ByRank even(const void* data, int type, int64_t count, bool added = false) {
  return [=](int rank) { return part(data, type, rank * count, count, added); };
}
ByRank uneven(const void* data, int type, Counts counts, Counts firsts, bool added = false) {
  return [=](int rank) { return part(data, type, firsts[rank], counts[rank], added); };
}
ByRank only(int chosen, ByRank parts) {
  return [=](int rank) { return rank == chosen ? parts(rank) : nullptr; };
}
Handle nothing(int) { return nullptr; }

Handle list(const std::vector<int>& members, const ByRank& parts) {
  Handles items;
  for (int member : members) items.push_back(parts(member));
  return list(items);
}

int call(const char* kernel, Communicator& comm, const string& series, const std::vector<int>& members,
         const ByRank& parts, int reduction, Handle result, void* stream) {
  Handle sent = list(members, parts);
  Exchange* exchange = prepare(kernel, comm, series, members, sent, reduction, {result});
  aclDestroyTensorList(list({sent, result}));
  return start(exchange, stream);
}

int move(const char* kernel, Communicator* comm, ByRank sent, ByRank received, void* stream) {
  auto all = comm->everyone();
  return call(kernel, *comm, "all", all, sent, 0, list(all, received), stream);
}

int reduce(const char* kernel, Communicator* comm, ByRank sent, int reduction, Handle result,
           void* stream) {
  return call(kernel, *comm, "all", comm->everyone(), sent, reduction, result, stream);
}

// The first half of an aclnn kernel. The lists are not destroyed, which would destroy their items.
int fuse(const char* kernel, const char* group, const Handles& inputs, int64_t option,
         const Handles& outputs, uint64_t* workspace, void** executor) {
  std::unique_lock held(lock);
  auto found = communicators.find(group);
  if (found == communicators.end()) return fail(kNotFound, "no communicator is named " + string(group));
  Communicator& comm = *found->second;
  held.unlock();
  Handle sent = list(Handles(comm.size, list(inputs)));
  *workspace = 0;
  *executor = prepare(kernel, comm, "fused", comm.everyone(), sent, option, outputs);
  return kOk;
}
}  // namespace

extern "C" {
uint32_t HcclGetCommConfigCapability() { return kCapabilities; }
int HcclGetCommAsyncError(Communicator*, int* error) { return *error = kOk; }
int HcclGetCommName(Communicator* comm, char* name) { return strcpy(name, comm->name.c_str()), kOk; }

int HcclGetRootInfo(char* folder) {
  strcpy(folder, (std::filesystem::temp_directory_path() / "hccl-XXXXXX").c_str());
  return mkdtemp(folder) ? kOk : fail(kNotFound, "the communicator's folder cannot be made");
}

// It returns when every rank has called it.
int HcclCommInitRootInfoConfig(uint32_t size, const char* folder, uint32_t rank, const char* config,
                               Communicator** made) {
  const char* name = config && config[kNameInConfig] ? config + kNameInConfig : folder;
  auto comm = *made = new Communicator{folder, string(name).substr(0, kNameLength - 1), (int)rank, (int)size};
  for (int peer : comm->everyone()) std::ofstream{comm->file("joined", rank, peer)};
  auto deadline = std::chrono::steady_clock::now() + kConnectTimeout;
  for (int peer : comm->everyone()) {
    for (; !exists(comm->file("joined", peer, rank)); std::this_thread::sleep_for(kPoll)) {
      if (std::chrono::steady_clock::now() > deadline) return fail(kTimedOut, "a rank has not joined");
    }
  }
  std::lock_guard held(lock);
  return communicators[comm->name] = comm, kOk;
}
int HcclCommInitRootInfo(uint32_t size, const char* folder, uint32_t rank, Communicator** made) {
  return HcclCommInitRootInfoConfig(size, folder, rank, nullptr, made);
}

int HcclCommDestroy(Communicator* comm) {
  for (int peer : comm->everyone()) unlink(comm->file("joined", peer, comm->rank).c_str());
  rmdir(comm->folder.c_str());  // The last rank finds it empty.
  std::lock_guard held(lock);
  return communicators.erase(comm->name), kOk;
}

int HcclGroupStart() { return group_depth++, kOk; }
int HcclGroupEnd() { return --group_depth ? kOk : launch(std::exchange(grouped, {})); }

int HcclAllReduce(void* in, void* out, uint64_t count, int type, int op, Communicator* comm,
                  void* stream) {
  Handle result = part(out, type, 0, count, true);
  return reduce(__func__, comm, whole(in, type, count, true), op, result, stream);
}
int HcclReduce(void* in, void* out, uint64_t count, int type, int op, int root, Communicator* comm,
               void* stream) {
  Handle result = only(root, whole(out, type, count, true))(comm->rank);
  return reduce(__func__, comm, only(root, whole(in, type, count, true)), op, result, stream);
}
int HcclReduceScatter(void* in, void* out, uint64_t count, int type, int op, Communicator* comm,
                      void* stream) {
  Handle result = part(out, type, 0, count, true);
  return reduce(__func__, comm, even(in, type, count, true), op, result, stream);
}
int HcclReduceScatterV(void* in, Counts counts, Counts firsts, void* out, uint64_t count, int type,
                       int op, Communicator* comm, void* stream) {
  Handle result = part(out, type, 0, count, true);
  return reduce(__func__, comm, uneven(in, type, counts, firsts, true), op, result, stream);
}

int HcclBroadcast(void* data, uint64_t count, int type, int root, Communicator* comm, void* stream) {
  ByRank parts = whole(data, type, count);
  if (comm->rank == root) return move(__func__, comm, parts, nothing, stream);
  return move(__func__, comm, nothing, only(root, parts), stream);
}
int HcclScatter(void* in, void* out, uint64_t count, int type, int root, Communicator* comm,
                void* stream) {
  ByRank sent = comm->rank == root ? even(in, type, count) : nothing;
  return move(__func__, comm, sent, only(root, whole(out, type, count)), stream);
}
int HcclAllGather(void* in, void* out, uint64_t count, int type, Communicator* comm, void* stream) {
  return move(__func__, comm, whole(in, type, count), even(out, type, count), stream);
}
int HcclAllGatherV(void* in, uint64_t count, void* out, Counts counts, Counts firsts, int type,
                   Communicator* comm, void* stream) {
  return move(__func__, comm, whole(in, type, count), uneven(out, type, counts, firsts), stream);
}
int HcclAlltoAll(void* in, uint64_t in_count, int in_type, void* out, uint64_t out_count,
                 int out_type, Communicator* comm, void* stream) {
  return move(__func__, comm, even(in, in_type, in_count), even(out, out_type, out_count), stream);
}
int HcclAlltoAllV(void* in, Counts in_counts, Counts in_firsts, int in_type, void* out,
                  Counts out_counts, Counts out_firsts, int out_type, Communicator* comm,
                  void* stream) {
  return move(__func__, comm, uneven(in, in_type, in_counts, in_firsts),
              uneven(out, out_type, out_counts, out_firsts), stream);
}

int HcclSend(void* in, uint64_t count, int type, int peer, Communicator* comm, void* stream) {
  string series = to_string(comm->rank) + "to" + to_string(peer);
  return call(__func__, *comm, series, {peer}, whole(in, type, count), 0, list({nullptr}), stream);
}
int HcclRecv(void* out, uint64_t count, int type, int peer, Communicator* comm, void* stream) {
  string series = to_string(peer) + "to" + to_string(comm->rank);
  return call(__func__, *comm, series, {peer}, nothing, 0, list({part(out, type, 0, count)}), stream);
}

struct SendRecvItem {
  int receives;
  void* data;
  uint64_t count;
  int type, peer;
};
int HcclBatchSendRecv(SendRecvItem* items, uint32_t size, Communicator* comm, void* stream) {
  HcclGroupStart();
  for (auto* item = items; item < items + size; item++)
    (item->receives ? HcclRecv : HcclSend)(item->data, item->count, item->type, item->peer, comm, stream);
  return HcclGroupEnd();
}

// The second half of a kernel, and the beginning of its first half, whose parameters follow.
#define FUSED(name, ...)                                                                          \
  int name(void*, uint64_t, void* executor, void* stream) { return start(executor, stream); }    \
  int name##GetWorkspaceSize(__VA_ARGS__, uint64_t* workspace, void** executor)
using H = Handle;
using Text = const char*;

FUSED(aclnnAllGatherMatmul, H x1, H x2, H bias, Text group, int64_t, int64_t, int64_t, H out,
      H gathered) {
  return fuse("aclnnAllGatherMatmul", group, {x1, x2, bias}, 0, {out, gathered}, workspace, executor);
}
FUSED(aclnnAllGatherMatmulV2, H x1, H x2, H bias, H x1_scale, H x2_scale, H, int64_t, Text group,
      int64_t, int64_t, int64_t, int64_t, Text, H out, H gathered, H) {
  return fuse("aclnnAllGatherMatmul", group, {x1, x2, bias, x1_scale, x2_scale}, 0, {out, gathered},
              workspace, executor);
}

FUSED(aclnnMatmulReduceScatter, H x1, H x2, H bias, Text group, Text, int64_t, int64_t, H out) {
  return fuse("aclnnMatmulReduceScatter", group, {x1, x2, bias}, 0, {out}, workspace, executor);
}
FUSED(aclnnMatmulReduceScatterV2, H x1, H x2, H bias, H x1_scale, H x2_scale, H, int64_t, Text group,
      Text, int64_t, int64_t, int64_t, Text, H out, H) {
  return fuse("aclnnMatmulReduceScatter", group, {x1, x2, bias, x1_scale, x2_scale}, 0, {out},
              workspace, executor);
}

FUSED(aclnnMatmulAllReduce, H x1, H x2, H bias, Text group, Text, int64_t, int64_t, H out) {
  return fuse("aclnnMatmulAllReduce", group, {x1, x2, bias}, 0, {out}, workspace, executor);
}
FUSED(aclnnMatmulAllReduceV2, H x1, H x2, H bias, H x3, Text group, Text, int64_t, int64_t, H out) {
  return fuse("aclnnMatmulAllReduce", group, {x1, x2, bias, 0, 0, x3}, 0, {out}, workspace, executor);
}
FUSED(aclnnQuantMatmulAllReduce, H x1, H x2, H bias, H x3, H scale, Text group, Text, int64_t,
      int64_t, H out) {
  return fuse("aclnnMatmulAllReduce", group, {x1, x2, bias, 0, scale, x3}, 0, {out}, workspace, executor);
}
FUSED(aclnnQuantMatmulAllReduceV2, H x1, H x2, H bias, H x3, H scale, H token_scale, Text group, Text,
      int64_t, int64_t, H out) {
  return fuse("aclnnMatmulAllReduce", group, {x1, x2, bias, token_scale, scale, x3}, 0, {out},
              workspace, executor);
}
FUSED(aclnnWeightQuantMatmulAllReduce, H x1, H x2, H bias, H scale, H offset, H x3, Text group, Text,
      int64_t, int64_t, int64_t group_size, H out) {
  return fuse("aclnnWeightQuantMatmulAllReduce", group, {x1, x2, bias, scale, offset, x3}, group_size,
              {out}, workspace, executor);
}

FUSED(aclnnAlltoAllvGroupedMatMul, H x, H weight, H, H, H mm_x, H mm_weight, Text group, int64_t,
      H sent, H received, bool transposed, bool mm_transposed, bool, H y, H mm_y, H permuted) {
  return fuse("aclnnAlltoAllvGroupedMatMul", group, {x, weight, sent, mm_x, mm_weight},
              transposed | mm_transposed << 1, {y, mm_y, permuted}, workspace, executor);
}
FUSED(aclnnGroupedMatMulAlltoAllv, H x, H weight, H, H, H mm_x, H mm_weight, Text group, int64_t,
      H sent, H received, bool transposed, bool mm_transposed, H y, H mm_y) {
  return fuse("aclnnGroupedMatMulAlltoAllv", group, {x, weight, sent, mm_x, mm_weight},
              transposed | mm_transposed << 1, {y, mm_y}, workspace, executor);
}
}
