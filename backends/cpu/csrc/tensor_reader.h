// Recognises the common call, a dense CPU tensor that needs no preparation, and finds its memory.
// Everything else, errors included, is left to Python's general path.
#pragma once

#include "binding.h"

#include "dlpack.h"
#include "job.h"

namespace accel {

class TensorReader {
 public:
  // Takes a native.TorchTable. False, with an exception set, if it is something else.
  bool load(PyObject* table);

  // Fills in `job` and returns the tensor that will hold the result. Null, with no exception set,
  // if this call is not one for the fast path.
  Ref prepare(PyObject* tensor, PyObject* op, bool in_place, Job& job) const;

  // Fills in `job` for two tensors of the plan's dtype, and gives their sizes in bytes. False, with
  // no exception set, if they are not for the fast path.
  bool prepare_pair(PyObject* plan, PyObject* source, PyObject* out, Job& job, size_t& source_bytes,
                    size_t& out_bytes) const;

  // Where a tensor's values are. Null, with no exception set, if it is not for the fast path.
  char* find_values(PyObject* tensor, size_t item_size) const;

  // Tells autograd that the tensor was written. False with an exception set.
  bool bump_version(PyObject* tensor) const;

 private:
  // A property of torch.Tensor, read without looking up its name.
  struct Property {
    Ref descriptor;
    descrgetfunc get = nullptr;
    Ref of(PyObject* tensor) const { return Ref(get(descriptor.get(), tensor, nullptr)); }
  };

  // Null unless the tensor is contiguous and on the CPU.
  struct Memory {
    char* address = nullptr;
    size_t numel = 0;
  };

  Ref try_prepare(PyObject* tensor, PyObject* op, bool in_place, Job& job) const;
  PyObject* find_plan(PyObject* op, PyObject* dtype) const;
  bool is_plain(PyObject* tensor) const;
  Memory locate_values(PyObject* tensor, size_t item_size) const;
  Memory locate(PyObject* tensor) const;
  Memory locate_by_methods(PyObject* tensor) const;

  Ref tensor_type_, parameter_type_, plans_, empty_like_, bump_versions_;
  Ref is_contiguous_, is_neg_, data_ptr_, numel_, storage_offset_;
  Property dtype_, is_cpu_, requires_grad_;
  // One C call in place of four into Python, where torch offers it.
  dlpack::DescribeFn describe_ = nullptr;
};

}  // namespace accel
