// The ranks that share one memory segment: its layout, their barrier, and their common failure.
//
// Time advances in steps, each ended by a barrier. Every rank has two slots and fills slot
// `step % 2` before the barrier of that step. Its peers may use the slot until they reach the next
// barrier, after which it is its owner's again. No other rule is needed to reuse memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace accel {

constexpr size_t kCacheLine = 64;
// The most that a rank publishes whole, right behind its step counter.
constexpr size_t kInlineBytes = 1024;

// What a rank believes the call to be. Opaque here; it only has to be equal on all ranks.
struct Signature {
  uint64_t what;
  uint64_t count;
  bool operator==(const Signature& other) const {
    return what == other.what && count == other.count;
  }
};

// Zero is none. The caller gives other values below 32 their meaning.
using Fault = uint32_t;

// The owner's eyes during a long wait or a long call.
class Monitor {
 public:
  // Called every few milliseconds with the length of the current wait. Returning false ends the
  // call; so does Team::fail, by any rank.
  virtual bool tick(double seconds_waited) = 0;

 protected:
  ~Monitor() = default;
};

class Team {
 public:
  // Two lines, because processors fetch lines in pairs.
  struct alignas(2 * kCacheLine) Header {
    std::atomic<uint64_t> step;
    Signature signature;
    bool wants_long_steps;
    alignas(32) char payload[kInlineBytes];
  };

  // About how much of a tensor one step moves. A long step is at least as much as a usual one.
  struct Chunks {
    size_t usual, long_step;
  };

  static size_t segment_bytes(int size, Chunks chunks);

  // `segment` starts out zeroed and page-aligned. `crowded` says that ranks outnumber cores.
  Team(void* segment, int rank, int size, Chunks chunks, bool crowded);

  // For ranks whose cores are busy with other work: one of them is nearly always off its core, so
  // barriers should be few. All switch together after a barrier, and back before their next call.
  void take_long_steps(bool on);

  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t cell_bytes() const { return cell_bytes_; }
  // The number of barriers that this rank has entered.
  uint64_t step() const { return step_; }

  Header& header(int rank, uint64_t step) const {
    return *reinterpret_cast<Header*>(slots_ + (2 * rank + step % 2) * slot_bytes_);
  }
  // The part of `rank`'s slot that is meant for `owner`.
  char* cell(int rank, uint64_t step, int owner) const {
    return reinterpret_cast<char*>(&header(rank, step) + 1) + owner * cell_stride_;
  }

  // Ends the step. Releases this rank's writes and, if it returns true, acquires all others'.
  bool barrier(Monitor& monitor);
  // The ranks that have not reached this rank's latest barrier.
  std::vector<int> absent() const;

  // Fails the team for good and wakes all sleepers. The first fault reported stands. Release.
  void fail(Fault fault, const std::vector<int>& culprits);
  // Acquire: after a fault is seen, so are its culprits.
  Fault fault() const { return control_->fault.load(std::memory_order_acquire); }
  std::vector<int> culprits() const;

 private:
  struct alignas(2 * kCacheLine) Control {
    std::atomic<Fault> fault;
    std::atomic<uint32_t> sleepers;
    std::atomic<uint32_t> bell;  // a futex
  };

  static size_t slots_offset(int size);
  std::atomic<uint32_t>& blame(int rank) const;
  int first_absent(int from) const;
  bool wait(int from, Monitor& monitor);
  void ring();

  const int rank_, size_;
  const bool crowded_;
  const size_t usual_cell_bytes_, long_cell_bytes_, slot_bytes_;
  size_t cell_bytes_, cell_stride_;
  Control* const control_;
  char* const slots_;
  uint64_t step_ = 0;
};

}  // namespace accel
