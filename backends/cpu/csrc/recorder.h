// Writes the ring of a group's last calls. accel/comm/recorder.py owns the memory, and reads it.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>

#include "team.h"

namespace accel {

class Recorder {
 public:
  void attach(void* ring) { ring_ = static_cast<Ring*>(ring); }

  void begin(const Signature& signature) {
    if (!ring_) return;
    const uint64_t number = ring_->entered.load(std::memory_order_relaxed) + 1;
    ring_->records[number % kCapacity] = {signature.what, signature.count, now()};
    ring_->entered.store(number, std::memory_order_release);
  }

  void end() {
    if (!ring_) return;
    const uint64_t number = ring_->entered.load(std::memory_order_relaxed);
    ring_->finished.store(number, std::memory_order_release);
  }

 private:
  static constexpr uint64_t kCapacity = 256;
  struct Record {
    uint64_t what, count, started;
  };
  struct Ring {
    std::atomic<uint64_t> entered, finished;
    Record records[kCapacity];
  };

  static uint64_t now() {
    timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * uint64_t{1000000000} + time.tv_nsec;
  }

  Ring* ring_ = nullptr;
};

}  // namespace accel
