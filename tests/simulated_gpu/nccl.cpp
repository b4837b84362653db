// The part of NCCL 2.28 that data-parallel training needs, for ranks on one machine.
//
// Ranks meet in a mapped file that is named by the unique id. Only non-blocking communicators are
// simulated: a call returns ncclInProgress, and a thread does its work. Unlike the real library's, a
// collective stays in progress until every rank has come. What would be undefined behaviour in the real
// library, such as a call on a communicator that was aborted, ends the process.
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "address.h"

enum ncclResult_t : int {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
};
struct ncclUniqueId {
  char internal[128];
};
struct ncclConfig_t {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char* netName;
  int splitShare, trafficClass;
  const char* commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
};
struct ncclComm;

namespace {

using namespace simulated;
using std::string;
using std::to_string;

constexpr int FLOAT32 = 7, SUM = 0, VERSION = 22809;
constexpr int DEADLINE_SECONDS = 120;
constexpr size_t CHUNK = 1 << 17;
constexpr char ID_PREFIX[] = "simulated-nccl-";

// All zeros, as in a new file, is its starting state. The file is sparse.
struct Shared {
  std::atomic<uint32_t> arrivals;
  std::atomic<int> ranks;
  std::atomic<bool> refused;
  struct Rank {
    std::atomic<bool> joined;
    int device;
    // Rounds use these in turn, so that one barrier a round is enough: nobody can be two ahead.
    struct {
      size_t count;
      float values[CHUNK];
    } posts[2];
  } rank[MAX_DEVICES];
};

struct Failure {
  ncclResult_t code;
  string message;
};

void require(bool condition, ncclResult_t code, const string& message) {
  if (!condition) throw Failure{code, message};
}

// A caller could ignore an error code, so a misuse that the real library would not survive is fatal.
void forbid(bool misuse, const string& message) {
  if (!misuse) return;
  std::fprintf(stderr, "simulated NCCL: %s\n", message.c_str());
  std::abort();
}

std::mutex last_error_mutex;
char last_error[1024];

ncclResult_t attempt(const std::function<void()>& work) {
  try {
    work();
    return ncclSuccess;
  } catch (const Failure& failure) {
    std::lock_guard lock(last_error_mutex);
    std::snprintf(last_error, sizeof last_error, "%s", failure.message.c_str());
    return failure.code;
  }
}

void log_line(const string& line) {
  const char* path = std::getenv("SIMULATED_NCCL_LOG");
  if (!path || !*path) return;
  // One appending write, so that ranks' lines do not mix.
  FILE* file = std::fopen(path, "ae");
  if (!file) return std::perror(path);
  std::fputs((line + "\n").c_str(), file);
  std::fclose(file);
}

}  // namespace

// A communicator is never freed, so that a use after its end can be detected.
struct ncclComm {
  const int rank, ranks, device;
  std::atomic<bool> closed{false};
  std::atomic<ncclResult_t> state{ncclSuccess};
  // The calls and the open groups that are using it.
  std::atomic<int> users{0};
  std::thread background{};
  Shared* shared = nullptr;
  uint32_t round = 0;

  string who() const { return "rank " + to_string(rank); }

  void barrier(const char* during) {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(DEADLINE_SECONDS);
    uint32_t target = ++round * ranks;
    if (++shared->arrivals == target) syscall(SYS_futex, &shared->arrivals, FUTEX_WAKE, INT_MAX);
    for (uint32_t seen; int32_t((seen = shared->arrivals) - target) < 0;) {
      require(!closed, ncclInternalError, who() + " was aborted during " + during);
      require(!shared->refused, ncclInvalidUsage, "another rank joined with a wrong rank or size");
      require(std::chrono::steady_clock::now() < deadline, ncclRemoteError,
              who() + " waited " + to_string(DEADLINE_SECONDS) + " s for its peers in " + during);
      // Short naps, to notice an abort.
      timespec nap{0, 10'000'000};
      syscall(SYS_futex, &shared->arrivals, FUTEX_WAIT, seen, &nap);
    }
  }

  void map(const string& path) {
    int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    void* memory = MAP_FAILED;
    if (file >= 0 && ftruncate(file, sizeof(Shared)) == 0)
      memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    string reason = std::strerror(errno);
    if (file >= 0) ::close(file);
    require(memory != MAP_FAILED, ncclSystemError, "cannot map " + path + ": " + reason);
    shared = static_cast<Shared*>(memory);
  }

  void unmap() {
    if (shared) munmap(std::exchange(shared, nullptr), sizeof(Shared));
  }

  void meet() {
    int agreed = 0;
    bool same_size = shared->ranks.compare_exchange_strong(agreed, ranks) || agreed == ranks;
    if (!same_size || shared->rank[rank].joined.exchange(true)) {
      shared->refused = true;
      throw Failure{ncclInvalidUsage, same_size ? who() + " joined twice"
                                                : who() + " expects " + to_string(ranks) +
                                                      " ranks, and another " + to_string(agreed)};
    }
    shared->rank[rank].device = device;
    barrier("ncclCommInitRank");
    for (int a = 0; a < ranks; ++a)
      for (int b = a + 1; b < ranks; ++b)
        require(shared->rank[a].device != shared->rank[b].device, ncclInvalidUsage,
                "Duplicate GPU detected : rank " + to_string(a) + " and rank " + to_string(b) +
                    " both on CUDA device " + to_string(shared->rank[a].device));
  }

  void join(const string& path) {
    try {
      map(path);
      meet();
    } catch (const Failure&) {
      unlink(path.c_str());
      unmap();
      throw;
    }
    // Everyone has it mapped, so from here on even a killed job leaves nothing behind.
    unlink(path.c_str());
    log_line("init " + who() + " of " + to_string(ranks));
  }

  void reduce_chunk(const float* from, float* to, size_t length, size_t count) {
    int turn = round % 2;
    shared->rank[rank].posts[turn].count = count;
    std::copy_n(from, length, shared->rank[rank].posts[turn].values);
    barrier("ncclAllReduce");
    for (int peer = 0; peer < ranks; ++peer) {
      size_t theirs = shared->rank[peer].posts[turn].count;
      require(theirs == count, ncclInvalidUsage,
              "ranks disagree on the count of ncclAllReduce: " + who() + " gave " + to_string(count) +
                  " and rank " + to_string(peer) + " gave " + to_string(theirs));
    }
    std::copy_n(shared->rank[0].posts[turn].values, length, to);
    for (int peer = 1; peer < ranks; ++peer)
      for (size_t i = 0; i < length; ++i) to[i] += shared->rank[peer].posts[turn].values[i];
  }

  void all_reduce(const float* from, float* to, size_t count) {
    // An empty collective takes a round too, so that its count is compared.
    for (size_t done = 0; done < count || done == 0; done += CHUNK)
      reduce_chunk(from + done, to + done, std::min(CHUNK, count - done), count);
  }

  void start(std::vector<std::function<void()>> queue) {
    if (background.joinable()) background.join();
    state = ncclInProgress;
    background = std::thread([this, queue = std::move(queue)] {
      state = attempt([&] {
        for (auto& work : queue) work();
      });
    });
  }

  void enter(const string& call) {
    ++users;
    forbid(closed, call + " on " + who() + ", whose communicator is gone");
  }

  // Peers are not told: with the real library they hang until they abort too.
  void close(const string& verb) {
    forbid(closed.exchange(true), verb + " of " + who() + ", whose communicator is gone");
    forbid(users > 0, verb + " of " + who() + ", whose communicator is in use");
    log_line(verb + " " + who());
    // The caller may free its buffers once the work in progress has ended.
    background.join();
    unmap();
  }
};

namespace {

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::map<ncclComm*, std::vector<std::function<void()>>> queues;
};
thread_local Group group;

void require_non_blocking(const ncclConfig_t* config) {
  require(config && config->size == sizeof *config && config->magic == 0xcafebeef && config->version == VERSION,
          ncclInvalidArgument, "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
  require(config->blocking == 0, ncclInvalidArgument, "only non-blocking communicators are simulated");
  require(!config->netName && !config->commName, ncclInvalidArgument, "names are not simulated");
  for (int option : {config->cgaClusterSize, config->minCTAs, config->maxCTAs, config->splitShare,
                     config->trafficClass, config->collnetEnable, config->CTAPolicy, config->shrinkShare,
                     config->nvlsCTAs, config->nChannelsPerNetPeer, config->nvlinkCentricSched})
    require(option == INT_MIN, ncclInvalidArgument, "options are not simulated");
}

void require_device(const ncclComm* comm, const void* address, const string& what) {
  int device = device_of(address);
  require(device == comm->device, ncclInvalidArgument,
          "ncclAllReduce: " + what + " belongs to " +
              (device < 0 ? "the host" : "device " + to_string(device)) + ", but " + comm->who() +
              " is on device " + to_string(comm->device));
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  return attempt([&] {
    require(version, ncclInvalidArgument, "ncclGetVersion: version is NULL");
    *version = VERSION;
  });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return attempt([&] {
    require(id, ncclInvalidArgument, "ncclGetUniqueId: uniqueId is NULL");
    std::random_device random;
    *id = {};
    std::snprintf(id->internal, sizeof id->internal, "%s%08x%08x%08x", ID_PREFIX, random(), random(),
                  random());
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm** out, int ranks, ncclUniqueId id, int rank, ncclConfig_t* config) {
  ncclResult_t result = attempt([&] {
    require(out, ncclInvalidArgument, "ncclCommInitRank: comm is NULL");
    *out = nullptr;
    require_non_blocking(config);
    require(rank >= 0 && rank < ranks && ranks <= MAX_DEVICES, ncclInvalidArgument,
            "Invalid rank requested : " + to_string(rank) + "/" + to_string(ranks));
    string name(id.internal, strnlen(id.internal, sizeof id.internal));
    require(name.rfind(ID_PREFIX, 0) == 0 && name.find('/') == string::npos, ncclInvalidArgument,
            "ncclCommInitRank: the id is not from ncclGetUniqueId");
    const char* directory = std::getenv("TMPDIR");
    string path = string(directory && *directory ? directory : "/tmp") + "/" + name;
    auto* comm = new ncclComm{rank, ranks, simulated_gpu_current_device()};
    comm->start({[=] { comm->join(path); }});
    *out = comm;
  });
  return result == ncclSuccess ? ncclInProgress : result;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, int type, int op, ncclComm* comm,
                           void* stream) {
  ncclResult_t result = attempt([&] {
    require(comm, ncclInvalidArgument, "the communicator is NULL");
    require(group.depth, ncclInvalidUsage, "ncclAllReduce: only calls in a group are simulated");
    auto [queue, is_first] = group.queues.try_emplace(comm);
    if (is_first) comm->enter("ncclAllReduce");
    forbid(comm->state == ncclInProgress, "ncclAllReduce on " + comm->who() + ", whose last call is in progress");
    require(comm->state == ncclSuccess, comm->state, "the communicator of " + comm->who() + " has failed before");
    require(type == FLOAT32 && op == SUM, ncclInvalidArgument,
            "ncclAllReduce: only the sum of float32 is simulated");
    if (count) require_device(comm, from, "sendbuff");
    if (count) require_device(comm, to, "recvbuff");
    if (stream) require_device(comm, stream, "the stream");
    queue->second.push_back([=] {
      comm->all_reduce(static_cast<float*>(on_host(from)), static_cast<float*>(on_host(to)), count);
    });
  });
  // A refused call fails its whole group.
  if (group.depth && result != ncclSuccess) group.error = result;
  return result;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!group.depth)
    return attempt([] { throw Failure{ncclInvalidUsage, "ncclGroupEnd: not in a group call"}; });
  if (--group.depth) return ncclSuccess;
  Group ended = std::exchange(group, {});
  for (auto& [comm, queue] : ended.queues) {
    if (ended.error == ncclSuccess) comm->start(std::move(queue));
    --comm->users;
  }
  return ended.error == ncclSuccess && !ended.queues.empty() ? ncclInProgress : ended.error;
}

ncclResult_t ncclCommGetAsyncError(ncclComm* comm, ncclResult_t* state) {
  return attempt([&] {
    require(comm && state, ncclInvalidArgument, "ncclCommGetAsyncError: an argument is NULL");
    comm->enter("ncclCommGetAsyncError");
    *state = comm->state;
    --comm->users;
  });
}

ncclResult_t ncclCommAbort(ncclComm* comm) {
  if (comm) comm->close("abort");
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm* comm) {
  if (!comm) return ncclSuccess;
  forbid(comm->state == ncclInProgress, "destroy of " + comm->who() + ", whose last call is in progress");
  comm->close("destroy");
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  static const char* const names[] = {
      "no error",         "unhandled cuda error", "unhandled system error",
      "internal error",   "invalid argument",     "invalid usage",
      "remote process exited or there was a network error", "NCCL operation in progress"};
  return result >= ncclSuccess && result <= ncclInProgress ? names[result] : "unknown result code";
}

// As in the real library, the message is the process's and the communicator is not read.
const char* ncclGetLastError(ncclComm*) {
  thread_local char copy[sizeof last_error];
  std::lock_guard lock(last_error_mutex);
  return std::strcpy(copy, last_error);
}

}  // extern "C"
