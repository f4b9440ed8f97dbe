// Emulates NCCL, with communicators that do not block. Any thread may drive any of the ranks.
//
// Everything that may wait for a peer does: a group stays in progress until the peers have made the
// matching calls, a send does not end before its receive has begun, and aborting one rank frees no
// other.
#include <nccl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "plait/tests/emulator/memory.h"
#include "plait/tests/emulator/runtime_call.h"

namespace plait::emulator {

// A link is a send and its receive. An all-gather has one for each pair of ranks.
struct Link {
  bool gathers;
  std::vector<std::byte> data;
  int ends = 0;  // This many of its ends have been called.
  // Indexed by whether the end receives. Each is submitted when that end's stream gets to it.
  std::array<OperationPtr, 2> reached = {std::make_shared<Operation>(),
                                         std::make_shared<Operation>()};
};

struct LinkEnd {
  ncclComm_t comm;
  bool receives;
  bool gathers;
  int peer;
  void* address;
  size_t bytes;
  cudaStream_t stream;
  std::shared_ptr<Link> link;
};

// Holds what the ranks of a communicator share.
struct Clique {
  int ranks = 0;
  std::set<int> gpus;
  std::set<int> closing;  // These ranks have finalized or aborted.
  // These links have only one end so far. They are keyed by sender, receiver and sequence number.
  std::map<std::array<int, 3>, std::shared_ptr<Link>> unmatched;
};

struct Group {
  int depth = 0;
  std::set<ncclComm_t> comms;
  std::vector<LinkEnd> ends;
  std::vector<ncclComm_t> aborted;
};

}  // namespace plait::emulator

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::shared_ptr<plait::emulator::Clique> clique;
  int rank;
  int gpu;
  int polls_left = 0;  // The last group ends after these, once the peers have done their part.
  std::map<std::pair<bool, int>, int> calls;  // Keyed by whether they receive, and by peer.
  std::vector<plait::emulator::LinkEnd> promised;
  std::vector<std::weak_ptr<plait::emulator::Operation>> queued;
};

namespace plait::emulator {
namespace {

thread_local Group group;
int live_communicators = 0;
const char* last_reason = "";

template <class Body>
ncclResult_t NcclCall(const Body& body,
                      std::source_location where = std::source_location::current()) {
  return Enter(where.function_name(), ncclInvalidUsage, body);
}

ncclResult_t Failure(ncclResult_t result, const char* reason) {
  last_reason = reason;
  return result;
}

void JoinGroup(ncclComm_t comm) {
  Require(group.depth > 0, "outside a group it is not emulated");
  Require(comm->polls_left == 0, "the communicator is still busy with the last group");
  Require(!comm->clique->closing.contains(comm->rank), "the communicator has been finalized");
  group.comms.insert(comm);
}

void AddEnd(const LinkEnd& end, ncclDataType_t type) {
  JoinGroup(end.comm);
  Require(type == ncclUint8, "this is not emulated");
  Require(end.peer >= 0 && end.peer < end.comm->clique->ranks, "there is no such rank");
  Require(end.stream->gpu == end.comm->gpu && end.stream->capture == nullptr,
          "the stream is of another device, or is being captured");
  Require(PlaceOf(end.address, end.bytes) == end.comm->gpu,
          "the bytes are not within an allocation of the rank's device");
  group.ends.push_back(end);
}

// Between two ranks, the nth send meets the nth receive.
void Match(LinkEnd end) {
  ncclComm& comm = *end.comm;
  const std::array key = {end.receives ? end.peer : comm.rank, end.receives ? comm.rank : end.peer,
                          comm.calls[{end.receives, end.peer}]++};
  std::shared_ptr<Link>& link = comm.clique->unmatched[key];
  if (link == nullptr) {
    link = std::make_shared<Link>(end.gathers, std::vector<std::byte>(end.bytes));
  }
  Require(link->gathers == end.gathers && link->data.size() == end.bytes,
          "the two ends do not agree");
  end.link = link;
  if (++link->ends == 2) comm.clique->unmatched.erase(key);
  end.stream->promised_to_nccl = true;
  comm.promised.push_back(std::move(end));
}

std::vector<LinkEnd> TakePromises(ncclComm& comm) {
  for (const LinkEnd& end : comm.promised) end.stream->promised_to_nccl = false;
  return std::exchange(comm.promised, {});
}

// A send reads its data when its own stream gets there, which may be long before the receive.
void KeepPromises(ncclComm& comm) {
  std::erase_if(comm.queued, [](const std::weak_ptr<Operation>& old) { return old.expired(); });
  std::map<cudaStream_t, Operation> lasts;
  for (const LinkEnd& end : TakePromises(comm)) {
    const auto submit = [&](std::vector<OperationPtr> after, std::function<void()> work) {
      OperationPtr operation = std::make_shared<Operation>(
          Operation::kNccl, 1U << comm.gpu, std::move(work), std::move(after), end.stream);
      Submit(operation);
      comm.queued.push_back(operation);
      return operation;
    };
    const OperationPtr start = submit({end.stream->last}, [end] {
      if (!end.receives) std::memcpy(end.link->data.data(), end.address, end.bytes);
      Submit(end.link->reached[end.receives ? 1 : 0]);
    });
    lasts[end.stream].after.push_back(
        submit({start, end.link->reached[end.receives ? 0 : 1]}, [end] {
          if (end.receives) std::memcpy(end.address, end.link->data.data(), end.bytes);
        }));
  }
  for (auto& [stream, last] : lasts) Enqueue(stream, std::move(last));
}

bool WaitsForPeers(const ncclComm& comm) {
  const Clique& clique = *comm.clique;
  return std::ssize(clique.gpus) < clique.ranks ||
         (clique.closing.contains(comm.rank) && std::ssize(clique.closing) < clique.ranks) ||
         std::ranges::any_of(comm.promised, [](const LinkEnd& end) { return end.link->ends < 2; });
}

ncclResult_t EndGroup(const Group& ended) {
  if (ended.comms.empty()) return ncclSuccess;
  if (FailsNow()) return Failure(ncclSystemError, "a socket was refused");
  for (const LinkEnd& end : ended.ends) Match(end);
  for (ncclComm_t comm : ended.comms) comm->polls_left = 1 + static_cast<int>(Random(3));
  return ncclInProgress;
}

// An abort ends NCCL's own work at once, but then waits for whatever else its GPU has queued.
void FinishAbort(ncclComm_t comm) {
  auto lock = Lock();
  while (!RunAllOf(comm->gpu)) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
  }
  delete comm;
}

}  // namespace

int LiveCommunicators() {
  const auto lock = Lock();
  return live_communicators;
}

}  // namespace plait::emulator

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NCCL spells them otherwise.
using namespace plait::emulator;  // NOLINT(google-build-using-namespace): these must be global.

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "emulated failure"; }

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  const auto lock = Lock();
  return last_reason;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return NcclCall([&] {
    static int64_t ids = 0;
    *id = {};
    std::memcpy(id->internal, &++ids, sizeof(ids));
    return FailsNow() ? Failure(ncclSystemError, "there is no network") : ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Group ended;
  const ncclResult_t result = NcclCall([&] {
    Require(group.depth > 0, "no group was started");
    return --group.depth == 0 ? EndGroup(ended = std::exchange(group, {})) : ncclSuccess;
  });
  for (ncclComm_t comm : ended.aborted) FinishAbort(comm);
  return result;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return NcclCall([&] {
    static auto& cliques = *new std::map<std::string, std::weak_ptr<Clique>>;
    Require(config->blocking == 0, "a communicator that blocks can have no deadline");
    std::erase_if(cliques, [](const auto& entry) { return entry.second.expired(); });
    std::weak_ptr<Clique>& known = cliques[std::string(id.internal, sizeof(id.internal))];
    const auto clique = known.expired() ? std::make_shared<Clique>(ranks) : known.lock();
    known = clique;
    Require(clique->ranks == ranks && rank < ranks, "the ranks do not agree on their number");
    Require(clique->gpus.insert(CurrentGpu()).second, "a GPU can be only one rank");
    ++live_communicators;
    JoinGroup(*comm = new ncclComm{clique, rank, CurrentGpu()});
    return ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return NcclCall([&] {
    if (comm->polls_left > 0 && !WaitsForPeers(*comm)) {
      if (--comm->polls_left == 0) KeepPromises(*comm);
    }
    *state = comm->polls_left > 0 ? ncclInProgress : ncclSuccess;
    if (controls().broken_link && !comm->queued.empty()) {
      *state = Failure(ncclRemoteError, "the link is down");
    }
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return NcclCall([&] {
    JoinGroup(comm);
    comm->clique->closing.insert(comm->rank);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return NcclCall([&] {
    Require(comm->clique->closing.contains(comm->rank) && comm->polls_left == 0,
            "it may block until the communicator has been finalized");
    Require(RunAllOf(comm->gpu), "it would wait for ever");
    --live_communicators;
    delete comm;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const auto lock = Lock();
    TakePromises(*comm);
    for (const std::weak_ptr<Operation>& queued : comm->queued) Cancel(queued.lock());
    comm->clique->closing.insert(comm->rank);
    --live_communicators;
    ++tally().aborts;
  }
  if (group.depth > 0) {
    group.aborted.push_back(comm);
  } else {
    FinishAbort(comm);
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return NcclCall([&] {
    AddEnd({comm, false, false, peer, const_cast<void*>(from), count, stream}, type);
    tally().sends += count > 1 ? 1 : 0;
    return ncclSuccess;
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return NcclCall([&] {
    AddEnd({comm, true, false, peer, to, count, stream}, type);
    return ncclSuccess;
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return NcclCall([&] {
    for (int peer = 0; peer < comm->clique->ranks; ++peer) {
      AddEnd({comm, false, true, peer, const_cast<void*>(from), count, stream}, type);
      AddEnd({comm, true, true, peer, static_cast<char*>(to) + peer * count, count, stream}, type);
    }
    tally().all_gathers += count > 1 && comm->rank == 0 ? 1 : 0;
    return ncclSuccess;
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
