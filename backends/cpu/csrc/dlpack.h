// The few parts of the DLPack 1.x ABI that are needed to look at a tensor without calling Python.
#pragma once

#include <cstdint>

namespace accel::dlpack {

constexpr char kCapsuleName[] = "dlpack_exchange_api";
constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1;

struct Tensor {
  char* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint32_t dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

// Fills in `out` from a Python tensor. Returns zero on success, and otherwise sets an exception.
using DescribeFn = int (*)(void* python_tensor, Tensor* out);

struct ExchangeApi {
  uint32_t major, minor;
  void* previous;
  void* unused[3];
  DescribeFn describe;  // may be null
};

}  // namespace accel::dlpack
