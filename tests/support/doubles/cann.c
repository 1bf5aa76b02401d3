// The functions of CANN that must do more than return 0, so that the real torch_npu runs.
// support/cann.py generates the others. Nothing is computed, but an all-reduce waits for the peers.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char* aclrtGetSocName() { return "Ascend910B3"; }
const char* aclGetRecentErrMsg() { return ""; }
int drvGetDevNum(int* count) { *count = 8; return 0; }
int aclrtGetDeviceCount(int* count) { *count = 8; return 0; }

// Without a folder for the communicators, starting the runtime is a test's failure.
int aclInit() { return getenv("TESTS_HCCL_FOLDER") ? 0 : puts("the runtime was started"); }

static int device;
int aclrtSetDevice(int index) { device = index; return 0; }
int aclrtGetDevice(int* index) { *index = device; return 0; }
size_t aclGetCompileoptSize() { return sizeof "disable"; }
int aclGetCompileopt(int option, char* value) { strcpy(value, "disable"); return 0; }
int aclrtMallocAlign32(void** memory, size_t bytes) { *memory = malloc(bytes); return 0; }
int aclrtCreateStreamWithConfig(void** stream) { *stream = malloc(1); return 0; }
int aclrtCreateEventExWithFlag(void** event) { *event = malloc(1); return 0; }
int aclrtCreateEventWithFlag(void** event) { *event = malloc(1); return 0; }
// torch_npu's queue records an event only after the earlier calls have returned.
int aclrtQueryEventStatus(void* event, int* is_complete) { *is_complete = 1; return 0; }

// A communicator is a file, to which each rank appends a byte for each call.
typedef struct { int file; long size, calls; } Communicator;

static int meet(Communicator* comm) {
  write(comm->file, "", 1);
  ++comm->calls;
  while (lseek(comm->file, 0, SEEK_END) < comm->size * comm->calls) usleep(10000);
  return 0;
}

int HcclGetRootInfo(char* path) {
  sprintf(path, "%s/XXXXXX", getenv("TESTS_HCCL_FOLDER"));
  return close(mkstemp(path));
}

int HcclCommInitRootInfoConfig(int size, char* path, int rank, void* config, Communicator** comm) {
  *comm = malloc(sizeof **comm);
  **comm = (Communicator){open(path, O_WRONLY | O_APPEND), size, 0};
  return meet(*comm);
}

// A batch of messages waits until the test releases it.
int HcclBatchSendRecv() {
  while (access(getenv("RELEASE"), F_OK)) usleep(10000);
  return 0;
}

int HcclAllReduce(void* from, void* to, size_t count, int dtype, int op, Communicator* comm) {
  return meet(comm);
}
