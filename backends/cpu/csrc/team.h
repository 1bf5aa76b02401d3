// A team is the set of ranks that share one memory segment. This file defines the segment's layout,
// the barrier, and the failure state that all ranks see.
//
// The segment holds a control block, one blame word per rank, and two slots per rank. A slot has a
// Header, and one cell per rank. A cell is a buffer for data meant for that rank.
//
// A collective is a series of steps, each ended by a barrier. Before the barrier of a step, every
// rank writes to its own slot number `step % 2`. Its peers may use that slot until they reach the
// next barrier, after which only its owner may touch it. This rule alone makes reusing slots safe.
//
// A lane is a further team of the same ranks, for one thread of each. It has its own headers and
// steps, but borrows the main team's cells and shares its failure state.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "waiting.h"

namespace accel {

constexpr size_t kCacheLine = 64;
// Data up to this size is written into the Header, right after the step counter, instead of a cell.
constexpr size_t kInlineBytes = 1024;
// The Header's room for data. An all-reduce of few ranks uses all of it.
constexpr size_t kPayloadBytes = 4096;

inline size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// Describes the collective that a rank called. Ranks compare signatures to detect mismatched calls.
// Python defines the encoding; C++ only tests for equality.
struct Signature {
  uint64_t what;
  uint64_t count;
  uint32_t context = 0;
  bool operator==(const Signature& other) const {
    return what == other.what && count == other.count && context == other.context;
  }
};

// Why a team failed. Zero means that it has not. The caller defines the values from 1 to 31.
using Fault = uint32_t;

// A callback that lets the caller check for Ctrl-C, dead ranks and timeouts during a collective.
class Monitor {
 public:
  // Called every 20 ms while a barrier waits, with the time waited so far, and periodically with 0
  // during a large transfer. Returning false aborts the call. So does Team::fail on any rank.
  virtual bool tick(double seconds_waited) = 0;

 protected:
  ~Monitor() = default;
};

class Team {
 public:
  // The start of a slot. Aligned to two cache lines, because processors fetch lines in pairs.
  struct alignas(2 * kCacheLine) Header {
    std::atomic<uint64_t> step;
    // A Signature, without its padding, so that the payload starts in the same cache line.
    uint64_t what, count;
    uint32_t context;
    bool has_offer;
    alignas(32) char payload[kPayloadBytes];

    Signature signature() const { return {what, count, context}; }
  };

  // Roughly how many bytes of a tensor one step moves: normally, and after take_long_steps(true).
  // `long_step` is at least `usual`.
  struct Chunks {
    size_t usual, long_step;
  };

  static constexpr int kMaxLanes = 16;

  static size_t segment_bytes(int size, Chunks chunks);

  // `segment` must be page-aligned and initially zeroed. `crowded` means that there are more ranks
  // than cores, so barriers do not spin.
  Team(void* segment, int rank, int size, Chunks chunks, bool crowded);

  // Switches to larger cells, so that a collective needs fewer barriers. This helps when the cores
  // are busy with other work, because nearly every barrier then waits for a descheduled rank. All
  // ranks must switch together, after a barrier, and switch back before their next call.
  void take_long_steps(bool on);

  // Returns how many lanes the cells are large enough for.
  int most_lanes() const;
  // Returns the team of lane `index`. Call it once for each lane, before any barrier.
  Team lane(int index) const;
  // Makes this lane use share `index` of the cells, of `count` equal shares.
  void use_share_of_cells(int index, int count);
  // Returns the size of a cell in each of `count` lanes.
  size_t cell_bytes_in(int count) const;

  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t cell_bytes() const { return cell_bytes_; }
  // Returns the number of barriers that this rank has entered.
  uint64_t step() const { return step_; }

  Header& header(int rank, uint64_t step) const { return headers_[2 * rank + step % 2]; }
  // Returns the cell that holds data for rank `owner`, in the slot that `rank` writes for `step`.
  char* cell(int rank, uint64_t step, int owner) const {
    return cells_ + (2 * rank + step % 2) * slot_bytes_ + share_offset_ + owner * cell_stride_;
  }

  // Waits for all ranks, ending the step. Releases this rank's writes and, if it returns true,
  // acquires all other ranks' writes. Returns false if the team fails or `monitor` aborts the wait.
  bool barrier(Monitor& monitor);
  // Returns the ranks that have not yet reached the barrier that this rank entered last. Any
  // thread may call this.
  std::vector<int> absent() const;

  // Waits until `is_ready()`, as a barrier waits for the ranks. Whoever makes that true must then
  // call `wake`. Both sides must use sequentially consistent accesses, as `Sleepers` needs.
  template <class Condition>
  bool wait_until(Condition is_ready, Monitor& monitor);
  void wake() { sleepers_->wake(); }

  // Fails the team permanently, blaming `culprits`, and wakes all sleeping ranks. Only the first
  // fault reported is recorded. Accesses to the fault are sequentially consistent.
  void fail(Fault fault, const std::vector<int>& culprits);
  // A rank that sees the fault also sees its culprits.
  Fault fault() const { return control_->fault.load(); }
  std::vector<int> culprits() const;

 private:
  struct alignas(2 * kCacheLine) Control {
    std::atomic<Fault> fault;
    // The main team's, and then each lane's.
    Sleepers sleepers[1 + kMaxLanes];
  };

  static size_t headers_offset(int size);
  static size_t cells_offset(int size);
  std::atomic<uint32_t>& blame(int rank) const;
  int first_absent(int from) const;

  const int rank_, size_;
  const bool crowded_;
  const size_t usual_cell_bytes_, long_cell_bytes_, slot_bytes_;
  size_t cell_bytes_, cell_stride_, share_offset_ = 0;
  Control* const control_;
  Sleepers* sleepers_;
  Header* headers_;
  char* const cells_;
  uint64_t step_ = 0;
};

template <class Condition>
bool Team::wait_until(Condition is_ready, Monitor& monitor) {
  for (int spin = crowded_ ? kSpins : 0; spin < kSpins; ++spin) {
    relax();
    if (is_ready()) return true;
  }
  const auto start = Clock::now();
  do {
    sched_yield();
    if (is_ready()) return true;
  } while (Clock::now() - start < kYieldFor);

  while (true) {
    sleepers_->sleep_unless([&] { return is_ready() || fault(); });
    if (is_ready()) return true;
    if (fault()) return false;
    if (!monitor.tick(std::chrono::duration<double>(Clock::now() - start).count())) return false;
    if (fault()) return false;
  }
}

}  // namespace accel
