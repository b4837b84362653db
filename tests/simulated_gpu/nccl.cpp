// The part of NCCL 2.28 that data-parallel training needs, for ranks on one machine.
//
// Ranks meet in a mapped file that is named by the unique id. Unlike the real library's, a
// collective blocks its caller until every rank has come.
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
struct ncclComm;

namespace {

using namespace simulated;
using std::string;
using std::to_string;

constexpr int FLOAT32 = 7, SUM = 0;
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

// Never freed, so that a call that races with an abort gets an error and no stale memory.
struct ncclComm {
  const int rank, ranks, device;
  std::atomic<bool> closed{false};
  std::atomic<ncclResult_t> error{ncclSuccess};
  std::mutex busy{};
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
    std::lock_guard lock(busy);
    try {
      map(path);
      meet();
    } catch (const Failure&) {
      closed = true;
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
    std::lock_guard lock(busy);
    require(!closed, ncclInternalError, who() + " was aborted before ncclAllReduce");
    require(error == ncclSuccess, error, "the communicator of " + who() + " has failed before");
    try {
      // An empty collective takes a round too, so that its count is compared.
      for (size_t done = 0; done < count || done == 0; done += CHUNK)
        reduce_chunk(from + done, to + done, std::min(CHUNK, count - done), count);
    } catch (const Failure& failure) {
      error = failure.code;
      throw;
    }
  }

  // Peers are not told: with the real library they hang until they abort too.
  void close(const string& verb) {
    require(!closed.exchange(true), ncclInvalidArgument,
            verb + " of " + who() + ", whose communicator is already gone");
    log_line(verb + " " + who());
    // Waits for a collective in progress, after which the caller may free its buffers.
    std::lock_guard lock(busy);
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

void submit(ncclComm* comm, std::function<void()> work) {
  if (group.depth)
    group.queues[comm].push_back(std::move(work));
  else
    work();
}

// A refused call fails its whole group.
ncclResult_t attempt_in_group(const std::function<void()>& work) {
  ncclResult_t result = attempt(work);
  if (group.depth && result != ncclSuccess) group.error = result;
  return result;
}

void require_open(const ncclComm* comm) {
  require(comm, ncclInvalidArgument, "the communicator is NULL");
  require(!comm->closed, ncclInvalidArgument, "the communicator of " + comm->who() + " is gone");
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
    *version = 22809;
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

ncclResult_t ncclCommInitRank(ncclComm** out, int ranks, ncclUniqueId id, int rank) {
  return attempt_in_group([&] {
    require(out, ncclInvalidArgument, "ncclCommInitRank: comm is NULL");
    *out = nullptr;
    require(rank >= 0 && rank < ranks && ranks <= MAX_DEVICES, ncclInvalidArgument,
            "Invalid rank requested : " + to_string(rank) + "/" + to_string(ranks));
    string name(id.internal, strnlen(id.internal, sizeof id.internal));
    require(name.rfind(ID_PREFIX, 0) == 0 && name.find('/') == string::npos, ncclInvalidArgument,
            "ncclCommInitRank: the id is not from ncclGetUniqueId");
    const char* directory = std::getenv("TMPDIR");
    string path = string(directory && *directory ? directory : "/tmp") + "/" + name;
    auto* comm = new ncclComm{rank, ranks, simulated_gpu_current_device()};
    submit(comm, [=] {
      comm->join(path);
      *out = comm;
    });
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, int type, int op, ncclComm* comm,
                           void* stream) {
  return attempt_in_group([&] {
    require_open(comm);
    require(type == FLOAT32 && op == SUM, ncclInvalidArgument,
            "ncclAllReduce: only the sum of float32 is simulated");
    if (count) require_device(comm, from, "sendbuff");
    if (count) require_device(comm, to, "recvbuff");
    if (stream) require_device(comm, stream, "the stream");
    submit(comm, [=] {
      comm->all_reduce(static_cast<float*>(on_host(from)), static_cast<float*>(on_host(to)), count);
    });
  });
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
  if (ended.error != ncclSuccess) return ended.error;
  // One thread may group the calls of several ranks, which then wait for each other.
  std::atomic<ncclResult_t> result{ncclSuccess};
  std::vector<std::thread> threads;
  for (auto& entry : ended.queues)
    threads.emplace_back([&result, &queue = entry.second] {
      ncclResult_t code = attempt([&] {
        for (auto& work : queue) work();
      });
      if (code != ncclSuccess) result = code;
    });
  for (auto& thread : threads) thread.join();
  return result;
}

ncclResult_t ncclCommGetAsyncError(ncclComm* comm, ncclResult_t* error) {
  return attempt([&] {
    require_open(comm);
    require(error, ncclInvalidArgument, "ncclCommGetAsyncError: asyncError is NULL");
    *error = comm->error;
  });
}

ncclResult_t ncclCommAbort(ncclComm* comm) {
  return comm ? attempt([&] { comm->close("abort"); }) : ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm* comm) {
  return comm ? attempt([&] { comm->close("destroy"); }) : ncclSuccess;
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
