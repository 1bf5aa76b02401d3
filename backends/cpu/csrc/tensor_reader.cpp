#include "tensor_reader.h"

#include <algorithm>

namespace accel {
namespace {

// No view's offset reaches this, and most addresses are above it.
constexpr uint64_t kBeyondAnyOffset = uint64_t{1} << 44;

// Clears a pending exception. The general path will hit the same error and report it to the other
// ranks. KeyboardInterrupt is not an Exception, so Ctrl-C still propagates.
void leave_error_to_general_path() {
  if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
}

// Computes what `shape_code` in accel/comm/signature.py does, for one shape.
class ShapeCode {
 public:
  void add(uint64_t length) {
    if (length == 1) return;
    code_ = (code_ * 40503 + length) % 65521;
    ++axes_;
  }
  uint32_t get() const { return axes_ > 1 ? code_ : 0; }

 private:
  uint64_t code_ = 0;
  int axes_ = 0;
};

}  // namespace

bool TensorReader::load(PyObject* table) {
  const auto fetch = [](Ref& into, PyObject* from, const char* name) {
    into = Ref(PyObject_GetAttrString(from, name));
    return bool(into);
  };
  const auto method = [&](Ref& into, const char* name) {
    return fetch(into, tensor_type_.get(), name);
  };
  const auto property = [&](Property& into, const char* name) {
    if (!method(into.descriptor, name)) return false;
    void* get = PyType_GetSlot(Py_TYPE(into.descriptor.get()), Py_tp_descr_get);
    into.get = reinterpret_cast<descrgetfunc>(get);
    if (!get) PyErr_Format(PyExc_TypeError, "Tensor.%s is not a property", name);
    return get != nullptr;
  };
  Ref capsule;
  if (!fetch(capsule, table, "dlpack_api")) return false;
  if (PyCapsule_IsValid(capsule.get(), dlpack::kCapsuleName)) {
    const void* pointer = PyCapsule_GetPointer(capsule.get(), dlpack::kCapsuleName);
    const auto* api = static_cast<const dlpack::ExchangeApi*>(pointer);
    if (api->major == dlpack::kMajorVersion) describe_ = api->describe;
  }
  return fetch(tensor_type_, table, "tensor_type") &&
         fetch(parameter_type_, table, "parameter_type") && fetch(plans_, table, "plans") &&
         fetch(empty_like_, table, "empty_like") && fetch(bump_versions_, table, "bump_versions") &&
         method(is_contiguous_, "is_contiguous") && method(is_neg_, "is_neg") &&
         method(data_ptr_, "data_ptr") && property(shape_, "shape") &&
         method(storage_offset_, "storage_offset") && property(dtype_, "dtype") &&
         property(is_cpu_, "is_cpu") && property(requires_grad_, "requires_grad");
}

Ref TensorReader::prepare(PyObject* tensor, PyObject* op, bool in_place, Job& job) const {
  Ref result = try_prepare(tensor, op, in_place, job);
  if (!result) leave_error_to_general_path();
  return result;
}

bool TensorReader::prepare_pair(PyObject* plan, PyObject* source, PyObject* out, Job& job,
                                size_t& source_bytes, size_t& out_bytes) const {
  const size_t item_size = PyLong_AsSize_t(PyTuple_GetItem(plan, 2));
  const Memory from =
      is_plain(source) && is_plain(out) ? locate_values(source, item_size) : Memory{};
  const Memory to = !from.address || out == source ? from : locate_values(out, item_size);
  if (!to.address || !to_kernel(PyTuple_GetItem(plan, 1), &job.reduce)) {
    leave_error_to_general_path();
    return false;
  }
  source_bytes = from.numel * item_size;
  out_bytes = to.numel * item_size;
  job.signature = {PyLong_AsUnsignedLongLong(PyTuple_GetItem(plan, 0)), from.numel,
                   from.shape_code};
  job.in = from.address;
  job.out = to.address;
  job.bytes = std::min(source_bytes, out_bytes);
  return true;
}

char* TensorReader::find_values(PyObject* tensor, size_t item_size) const {
  char* address = is_plain(tensor) ? locate_values(tensor, item_size).address : nullptr;
  if (!address) leave_error_to_general_path();
  return address;
}

Ref TensorReader::try_prepare(PyObject* tensor, PyObject* op, bool in_place, Job& job) const {
  if (!is_plain(tensor)) return Ref();
  const Ref dtype = dtype_.of(tensor);
  PyObject* plan = dtype ? find_plan(op, dtype.get()) : nullptr;
  if (!plan) return Ref();
  const size_t item_size = PyLong_AsSize_t(PyTuple_GetItem(plan, 2));
  const Memory memory = locate_values(tensor, item_size);
  if (!memory.address || (!in_place && requires_grad_.of(tensor).get() != Py_False) ||
      !to_kernel(PyTuple_GetItem(plan, 1), &job.reduce)) {
    return Ref();
  }

  job.signature = {PyLong_AsUnsignedLongLong(PyTuple_GetItem(plan, 0)), memory.numel,
                   memory.shape_code};
  job.bytes = memory.numel * item_size;
  job.in = job.out = memory.address;
  if (in_place) return Ref::share(tensor);
  Ref result = call(empty_like_.get(), tensor);
  // Under a torch function or dispatch mode, empty_like may return a tensor subclass.
  const bool plain = result && Py_TYPE(result.get()) == (PyTypeObject*)tensor_type_.get();
  job.out = plain ? locate(result.get()).address : nullptr;
  return job.out ? std::move(result) : Ref();
}

bool TensorReader::bump_version(PyObject* tensor) const {
  const Ref tensors(PyTuple_Pack(1, tensor));
  return tensors && call(bump_versions_.get(), tensors.get());
}

// Ops are compared by identity, because hashing an enum would call back into Python.
PyObject* TensorReader::find_plan(PyObject* op, PyObject* dtype) const {
  for (Py_ssize_t i = 0, count = PyTuple_Size(plans_.get()); i < count; ++i) {
    PyObject* entry = PyTuple_GetItem(plans_.get(), i);
    if (PyTuple_GetItem(entry, 0) == op) return PyDict_GetItem(PyTuple_GetItem(entry, 1), dtype);
  }
  return nullptr;
}

bool TensorReader::is_plain(PyObject* tensor) const {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  return type == tensor_type_.get() || type == parameter_type_.get();
}

// Like `locate`, but also returns null if the memory does not hold the tensor's actual values: if
// the tensor is lazily negated, or its storage has been freed.
TensorReader::Memory TensorReader::locate_values(PyObject* tensor, size_t item_size) const {
  const Memory memory = locate(tensor);
  if (!memory.address || call(is_neg_.get(), tensor).get() != Py_False) return {};
  // FSDP leaves views of freed storage. Their base pointer is null, so address equals byte offset.
  const auto address = reinterpret_cast<size_t>(memory.address);
  if (address >= kBeyondAnyOffset) return memory;
  const Ref offset = call(storage_offset_.get(), tensor);
  return !offset || address == PyLong_AsSize_t(offset.get()) * item_size ? Memory{} : memory;
}

TensorReader::Memory TensorReader::locate(PyObject* tensor) const {
  if (!describe_) return locate_by_methods(tensor);
  dlpack::Tensor view;
  if (describe_(tensor, &view) != 0 || view.device_type != dlpack::kCpu || !view.data) return {};
  int64_t numel = 1;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides && view.strides[axis] != numel) return {};
    numel *= view.shape[axis];
  }
  ShapeCode code;
  for (int axis = 0; axis < view.ndim; ++axis) code.add(view.shape[axis]);
  return {view.data + view.byte_offset, static_cast<size_t>(numel), code.get()};
}

TensorReader::Memory TensorReader::locate_by_methods(PyObject* tensor) const {
  if (is_cpu_.of(tensor).get() != Py_True || call(is_contiguous_.get(), tensor).get() != Py_True) {
    return {};
  }
  const Ref address = call(data_ptr_.get(), tensor);
  const Ref shape = address ? shape_.of(tensor) : Ref();
  if (!shape) return {};
  size_t numel = 1;
  ShapeCode code;
  for (Py_ssize_t axis = 0; axis < PyTuple_Size(shape.get()); ++axis) {
    const size_t length = PyLong_AsSize_t(PyTuple_GetItem(shape.get(), axis));
    numel *= length;
    code.add(length);
  }
  return {static_cast<char*>(PyLong_AsVoidPtr(address.get())), numel, code.get()};
}

}  // namespace accel
