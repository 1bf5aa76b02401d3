// _native.Channel: the Python object through which one rank runs shared-memory collectives.
// _native.pyi documents its methods.
#include "binding.h"

#include <unistd.h>

#include "all_reduce.h"
#include "float_mode.h"
#include "one_way.h"
#include "tensor_reader.h"

namespace accel {
namespace {

// The state behind a Channel object. `busy`, `waiting` and `thread` change only under the GIL. The
// other members are used only by the thread whose collective is running.
struct Channel final : Monitor {
  Channel(PyObject* self, void* segment, int rank, int size, Team::Chunks chunks, bool crowded,
          const InstructionSet& set, PyObject* watcher, Fault interrupted)
      : self(self),
        team(segment, rank, size, chunks, crowded),
        all_reduce(team, set.swap_cell),
        watcher(Ref::share(watcher)),
        interrupted(interrupted) {}

  // Takes the GIL, runs pending signal handlers and calls the Python watcher. If either raises, as
  // on Ctrl-C, or the channel is closing, fails the team so that the other ranks stop waiting.
  bool tick(double seconds_waited) override {
    take_gil(thread);
    const bool fine = PyErr_CheckSignals() == 0 &&
                      Ref(PyObject_CallMethod(watcher.get(), "tick", "Od", self, seconds_waited));
    PyEval_SaveThread();
    if (!fine || closing) team.fail(interrupted, {team.rank()});
    return fine;
  }

  // Calls `collective` with the GIL released. Returns false, with an exception set, if it fails.
  template <class Collective>
  bool run(Collective collective) {
    if (!wait_until_free()) return false;
    busy = true;
    thread = PyThreadState_Get();
    PyEval_SaveThread();
    const Outcome outcome = collective();
    take_gil(thread);
    if (outcome != Outcome::kDone && !PyErr_Occurred()) {
      const char* method = outcome == Outcome::kMismatch ? "raise_mismatch" : "raise_fault";
      Ref(PyObject_CallMethod(watcher.get(), method, "O", self));
    }
    busy = false;
    if (closing) watcher = Ref();
    return outcome == Outcome::kDone;
  }

  // Waits for another thread's collective to finish. Returns false, with an exception set, on
  // Ctrl-C, if the channel is closed, or if this thread is already in a collective. Polling is
  // enough: only threads that share a group wait here, and the running collective has a timeout.
  bool wait_until_free() {
    while (busy && thread != PyThreadState_Get()) {
      ++waiting;
      PyThreadState* waiter = PyEval_SaveThread();
      usleep(50);
      take_gil(waiter);
      --waiting;
      if (PyErr_CheckSignals() < 0) return false;
    }
    return !(closing || busy) || raise_unavailable();
  }

  // Sets an AccelError that says why no collective can start. Always returns false.
  bool raise_unavailable() const {
    const Ref errors(PyImport_ImportModule("accel.errors"));
    const Ref type(errors ? PyObject_GetAttrString(errors.get(), "AccelError") : nullptr);
    const char* why =
        closing ? "this group was destroyed" : "a collective is already running on this group";
    if (type) PyErr_SetString(type.get(), why);
    return false;
  }

  PyObject* const self;
  Team team;
  AllReduce all_reduce;
  TensorReader reader;
  // The Python watcher keeps the segment mapped, so it is released only while no call is running.
  Ref watcher;
  const Fault interrupted;
  PyThreadState* thread = nullptr;
  bool busy = false;
  int waiting = 0;
  std::atomic<bool> closing{false};
};

struct ChannelObject {
  PyObject base;
  Channel* channel;
};

Channel& channel_of(PyObject* self) { return *reinterpret_cast<ChannelObject*>(self)->channel; }

// Returns the team, or null with an exception set if close() has released its memory.
Team* team_of(PyObject* self) {
  Channel& channel = channel_of(self);
  return channel.watcher || channel.raise_unavailable() ? &channel.team : nullptr;
}

PyObject* to_list(const std::vector<int>& ranks) {
  Ref list(PyList_New(0));
  for (int rank : ranks) {
    const Ref item(PyLong_FromLong(rank));
    if (!list || !item || PyList_Append(list.get(), item.get()) < 0) return nullptr;
  }
  return list.release();
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  void* segment;
  int rank, size, crowded;
  Team::Chunks chunks;
  const InstructionSet* set;
  PyObject *table, *watcher;
  Fault interrupted;
  if (!PyArg_ParseTuple(args, "O&iiO&pO&OOI", to_address, &segment, &rank, &size, to_chunks,
                        &chunks, &crowded, to_instruction_set, &set, &table, &watcher,
                        &interrupted)) {
    return nullptr;
  }
  if (rank < 0 || rank >= size) return PyErr_Format(PyExc_ValueError, "rank %d of %d", rank, size);
  Ref self(PyType_GenericAlloc(type, 0));
  if (!self) return nullptr;
  reinterpret_cast<ChannelObject*>(self.get())->channel =
      new Channel(self.get(), segment, rank, size, chunks, crowded, *set, watcher, interrupted);
  return channel_of(self.get()).reader.load(table) ? self.release() : nullptr;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete &channel_of(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* fast_path(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "expected four arguments");
  Channel& channel = channel_of(self);
  // If other threads are using the channel, fall back to the general path, which queues fairly.
  const bool eligible =
      !channel.busy && !channel.waiting && (args[2] == Py_None || PyBool_Check(args[2]));
  const bool in_place = args[3] == Py_True;
  Job job;
  Ref result = eligible ? channel.reader.prepare(args[0], args[1], in_place, job) : Ref();
  if (!result) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  if (!channel.run([&] { return channel.all_reduce.run(job, channel); })) return nullptr;
  if (in_place && !channel.reader.bump_version(args[0])) return nullptr;
  return result.release();
}

// Converts a tuple of (signature, kernel or None, source address, out address, nbytes) to a Job.
int to_job(PyObject* tuple, void* address) {
  Job& job = *static_cast<Job*>(address);
  unsigned long long what, count;
  PyObject* kernel;
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(tuple, "(KK)OO&O&n", &what, &count, &kernel, to_address, &job.in,
                        to_address, &job.out, &bytes)) {
    return 0;
  }
  job.signature = {what, count};
  job.bytes = bytes;
  job.reduce = nullptr;
  return kernel == Py_None || to_kernel(kernel, &job.reduce);
}

template <class Collective>
PyObject* run(PyObject* self, Collective collective) {
  Channel& channel = channel_of(self);
  return channel.run([&] { return collective(channel); }) ? Py_NewRef(Py_None) : nullptr;
}

// These values must match accel.ops.Collective.
enum : long { kReduceScatter = 1, kAllGather = 2, kBroadcast = 3 };

// Returns whether `whole` is the size of one `part` per rank, and `part` either does not overlap
// `whole` or is exactly this rank's share of it.
bool fits(const Team& team, const char* part, size_t bytes, const char* whole, size_t whole_bytes) {
  const bool apart = part + bytes <= whole || whole + whole_bytes <= part;
  return whole_bytes == team.size() * bytes && (apart || part == whole + team.rank() * bytes);
}

PyObject* fast_path_into(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "expected five arguments");
  Channel& channel = channel_of(self);
  Team& team = channel.team;
  const long collective = PyLong_AsLong(args[0]), root = PyLong_AsLong(args[1]);
  Job job;
  size_t in_bytes, out_bytes;
  const bool eligible =
      !PyErr_Occurred() && !channel.busy && !channel.waiting &&
      channel.reader.prepare_pair(args[2], args[3], args[4], job, in_bytes, out_bytes);
  if (!eligible) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_False);

  bool done;
  if (collective == kReduceScatter && fits(team, job.out, out_bytes, job.in, in_bytes)) {
    done = channel.run([&] { return reduce_scatter(team, job, channel); });
  } else if (collective == kAllGather && fits(team, job.in, in_bytes, job.out, out_bytes)) {
    done = channel.run([&] { return all_gather(team, job, channel); });
  } else if (collective == kBroadcast && root >= 0 && root < team.size()) {
    done = channel.run([&] { return broadcast(team, job, static_cast<int>(root), channel); });
  } else {
    Py_RETURN_FALSE;
  }
  return done ? Py_NewRef(Py_True) : nullptr;
}

PyObject* all_reduce(PyObject* self, PyObject* args) {
  Job job;
  int wants_long_steps;
  if (!PyArg_ParseTuple(args, "O&p", to_job, &job, &wants_long_steps)) return nullptr;
  job.wants_long_steps = wants_long_steps;
  return run(self, [&](Channel& channel) { return channel.all_reduce.run(job, channel); });
}

// Binds a collective whose only argument is a job.
template <Outcome (*collective)(Team&, const Job&, Monitor&)>
PyObject* run_job(PyObject* self, PyObject* job_tuple) {
  Job job;
  if (!to_job(job_tuple, &job)) return nullptr;
  return run(self, [&](Channel& channel) { return collective(channel.team, job, channel); });
}

PyObject* broadcast(PyObject* self, PyObject* args) {
  Job job;
  int root;
  if (!PyArg_ParseTuple(args, "O&i", to_job, &job, &root)) return nullptr;
  if (root < 0 || root >= channel_of(self).team.size()) {
    return PyErr_Format(PyExc_ValueError, "no rank %d", root);
  }
  return run(self,
             [&](Channel& channel) { return accel::broadcast(channel.team, job, root, channel); });
}

// Runs an all-reduce and a norm. If `is_fused`, each row is normalised as soon as it is summed.
// Otherwise the norm runs after the whole all-reduce.
PyObject* sum_and_norm(PyObject* self, const Job& job, const NormJob& then, bool is_fused) {
  const Team& team = channel_of(self).team;
  const size_t rows = then.norm.rows;
  if (!job.bytes || !rows || (is_fused && job.bytes / rows > team.size() * team.cell_bytes())) {
    return PyErr_Format(PyExc_ValueError, "there must be rows, and each must fit a slot");
  }
  return run(self, [&](Channel& channel) {
    if (is_fused) return accel::sum_and_norm(channel.team, job, then, channel);
    const Outcome outcome = channel.all_reduce.run(job, channel);
    const DefaultFloatMode mode;
    if (outcome == Outcome::kDone) then.kernel(then.norm, 0, rows);
    return outcome;
  });
}

PyObject* sum_and_norm(PyObject* self, PyObject* args) {
  Job job;
  NormJob then;
  if (!PyArg_ParseTuple(args, "O&O&", to_job, &job, to_norm_job, &then)) return nullptr;
  return sum_and_norm(self, job, then, true);
}

PyObject* fast_path_norm(PyObject* self, PyObject* args) {
  const Channel& channel = channel_of(self);
  PyObject *plan, *source, *residual, *weight, *out, *total;
  Job job;
  NormJob then;
  Norm& norm = then.norm;
  Py_ssize_t width;
  int rounds_first, is_fused;
  if (!PyArg_ParseTuple(args, "(OO&n)OOOOOffpp", &plan, to_norm_kernel, &then.kernel, &width,
                        &source, &residual, &weight, &out, &total, &norm.eps, &norm.scale,
                        &rounds_first, &is_fused)) {
    return nullptr;
  }
  const TensorReader& reader = channel.reader;
  const size_t item_size = PyLong_AsSize_t(PyTuple_GetItem(plan, 2));
  size_t source_bytes, total_bytes;
  norm.residual = nullptr;
  const bool eligible =
      width > 0 && !channel.busy && !channel.waiting &&
      reader.prepare_pair(plan, source, total, job, source_bytes, total_bytes) &&
      (norm.out = reader.find_values(out, item_size)) &&
      (norm.weight = reader.find_values(weight, item_size)) &&
      (residual == Py_None || (norm.residual = reader.find_values(residual, item_size)));
  if (!eligible) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_False);
  norm.total = job.out;
  norm.rows = job.signature.count / width;
  norm.width = width;
  norm.rounds_first = rounds_first;
  return Ref(sum_and_norm(self, job, then, is_fused)) ? Py_NewRef(Py_True) : nullptr;
}

PyObject* barrier(PyObject* self, PyObject*) {
  return run(self, [](Channel& channel) {
    const bool passed = !channel.team.fault() && channel.team.barrier(channel);
    return passed ? Outcome::kDone : Outcome::kStopped;
  });
}

PyObject* slot(PyObject* self, PyObject* args) {
  int rank;
  unsigned long long step;
  const Team* team = team_of(self);
  if (!team || !PyArg_ParseTuple(args, "iK", &rank, &step)) return nullptr;
  if (rank < 0 || rank >= team->size()) return PyErr_Format(PyExc_ValueError, "no rank %d", rank);
  return Py_BuildValue("Nn", PyLong_FromVoidPtr(team->cell(rank, step, 0)),
                       static_cast<Py_ssize_t>(team->size() * team->cell_bytes()));
}

PyObject* signature(PyObject* self, PyObject* args) {
  int rank;
  const Team* team = team_of(self);
  if (!team || !PyArg_ParseTuple(args, "i", &rank)) return nullptr;
  if (rank < 0 || rank >= team->size()) return PyErr_Format(PyExc_ValueError, "no rank %d", rank);
  const Signature& found = team->header(rank, team->step()).signature;
  return Py_BuildValue("KK", static_cast<unsigned long long>(found.what),
                       static_cast<unsigned long long>(found.count));
}

PyObject* absent(PyObject* self, PyObject*) {
  const Team* team = team_of(self);
  return team ? to_list(team->absent()) : nullptr;
}

PyObject* fail(PyObject* self, PyObject* args) {
  Fault fault;
  PyObject* list;
  Team* team = team_of(self);
  if (!team || !PyArg_ParseTuple(args, "IO!", &fault, &PyList_Type, &list)) return nullptr;
  if (fault == 0 || fault >= 32) return PyErr_Format(PyExc_ValueError, "no fault %u", fault);
  std::vector<int> culprits;
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    const long rank = PyLong_AsLong(PyList_GetItem(list, i));
    if (rank < 0 || rank >= team->size()) return PyErr_Format(PyExc_ValueError, "no such rank");
    culprits.push_back(static_cast<int>(rank));
  }
  team->fail(fault, culprits);
  Py_RETURN_NONE;
}

PyObject* failure(PyObject* self, PyObject*) {
  const Team* team = team_of(self);
  return team ? Py_BuildValue("IN", team->fault(), to_list(team->culprits())) : nullptr;
}

PyObject* steps(PyObject* self, PyObject*) {
  return PyLong_FromUnsignedLongLong(channel_of(self).team.step());
}

PyObject* close(PyObject* self, PyObject*) {
  Channel& channel = channel_of(self);
  channel.closing = true;
  if (!channel.busy) channel.watcher = Ref();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"fast_path", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fast_path)),
     METH_FASTCALL, nullptr},
    {"fast_path_into", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fast_path_into)),
     METH_FASTCALL, nullptr},
    {"all_reduce", all_reduce, METH_VARARGS, nullptr},
    {"reduce_scatter", run_job<reduce_scatter>, METH_O, nullptr},
    {"all_gather", run_job<all_gather>, METH_O, nullptr},
    {"broadcast", broadcast, METH_VARARGS, nullptr},
    {"sum_and_norm", sum_and_norm, METH_VARARGS, nullptr},
    {"fast_path_norm", fast_path_norm, METH_VARARGS, nullptr},
    {"barrier", barrier, METH_NOARGS, nullptr},
    {"slot", slot, METH_VARARGS, nullptr},
    {"signature", signature, METH_VARARGS, nullptr},
    {"absent", absent, METH_NOARGS, nullptr},
    {"fail", fail, METH_VARARGS, nullptr},
    {"failure", failure, METH_NOARGS, nullptr},
    {"steps", steps, METH_NOARGS, nullptr},
    {"close", close, METH_NOARGS, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(create)},
    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
    {Py_tp_methods, methods},
    {},
};

PyType_Spec spec = {"accel.backends.cpu._native.Channel", sizeof(ChannelObject), 0,
                    Py_TPFLAGS_DEFAULT, slots};

}  // namespace

PyObject* make_channel_type() { return PyType_FromSpec(&spec); }

}  // namespace accel
