// The little of Python's C API that the shim calls. It is declared here so that the build needs
// none of Python's headers, and all but two names are the same in every version from 3.10 on.
#pragma once

#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

extern "C" {
#pragma GCC visibility push(default)

struct PythonObject;
struct PythonMethod {
  const char* name;
  PythonObject* (*call)(PythonObject* self, PythonObject* const* arguments, ssize_t count);
  int flags;
  const char* documentation;
};

struct PythonProperty {
  const char* name;
  PythonObject* (*get)(PythonObject* self, void* closure);
  void* set;
  const char* documentation;
  void* closure;
};

// The start of a PyTypeObject.
struct PythonType {
  void* before[6];
  void (*free)(PythonObject*);  // tp_dealloc
};
extern PythonType PyCode_Type;

// A PyMemAllocatorEx.
struct PythonAllocator {
  void* context;
  void* (*allocate)(void* context, size_t bytes);
  void* (*allocate_zeros)(void* context, size_t count, size_t bytes);
  void* (*reallocate)(void* context, void* block, size_t bytes);
  void (*release)(void* context, void* block);
};
void PyMem_GetAllocator(int domain, PythonAllocator*);
void PyMem_SetAllocator(int domain, PythonAllocator*);

extern PythonObject _Py_NoneStruct;
extern PythonObject *PyExc_OSError, *PyExc_OverflowError, *PyExc_TypeError;

void Py_IncRef(PythonObject*);
void Py_DecRef(PythonObject*);
void* PyType_GetSlot(PythonObject* type, int slot);
int PyObject_IsTrue(PythonObject*);
PythonObject* PyObject_GetAttrString(PythonObject*, const char* name);
int PyObject_SetAttrString(PythonObject*, const char* name, PythonObject* value);
PythonObject* PyObject_CallObject(PythonObject* function, PythonObject* arguments);
PythonObject* PyImport_ImportModule(const char* name);
PythonObject* PyModule_New(const char* name);
PythonObject* PyCFunction_NewEx(PythonMethod*, PythonObject* self, PythonObject* module);
PythonObject* PyCapsule_New(void* pointer, const char* name, void (*destroy)(PythonObject*));
void* PyCapsule_GetPointer(PythonObject*, const char* name);

PythonObject* PyBool_FromLong(long);
PythonObject* PyLong_FromLongLong(long long);
PythonObject* PyLong_FromUnsignedLongLong(unsigned long long);
long long PyLong_AsLongLong(PythonObject*);
unsigned long long PyLong_AsUnsignedLongLong(PythonObject*);
PythonObject* PyBytes_FromStringAndSize(const char* data, ssize_t size);
int PyBytes_AsStringAndSize(PythonObject*, char** data, ssize_t* size);
PythonObject* PyUnicode_DecodeUTF8(const char* data, ssize_t size, const char* errors);
PythonObject* PyUnicode_AsEncodedString(PythonObject*, const char* encoding, const char* errors);
int PyUnicode_FSConverter(PythonObject*, void* result);
PythonObject* PySequence_Tuple(PythonObject*);
PythonObject* PyTuple_Pack(ssize_t size, ...);
ssize_t PyTuple_Size(PythonObject*);
PythonObject* PyTuple_GetItem(PythonObject*, ssize_t index);
PythonObject* PyList_New(ssize_t size);
int PyList_Append(PythonObject* list, PythonObject* item);
PythonObject* PyDict_New();
int PyDict_SetItem(PythonObject* dict, PythonObject* key, PythonObject* value);

PythonObject* PyErr_Occurred();
PythonObject* PyErr_NoMemory();
PythonObject* PyErr_Format(PythonObject* type, const char* format, ...);
PythonObject* PyErr_SetFromErrno(PythonObject* type);
void PyErr_SetString(PythonObject* type, const char* message);
void PyErr_SetObject(PythonObject* type, PythonObject* arguments);
void PyErr_WriteUnraisable(PythonObject* source);

[[gnu::weak]] void* _PyThreadState_UncheckedGet();  // up to Python 3.12
[[gnu::weak]] void* PyThreadState_GetUnchecked();
[[gnu::weak]] int _Py_IsFinalizing();  // up to Python 3.12
[[gnu::weak]] int Py_IsFinalizing();
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int state);
int Py_AddPendingCall(int (*call)(void*), void* argument);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* state);

#pragma GCC visibility pop
}

namespace memwatch {

constexpr int kFastCall = 0x80;                                      // METH_FASTCALL
constexpr int kFreeSlot = 52;                                        // Py_tp_dealloc
constexpr int kPropertiesSlot = 73;                                  // Py_tp_getset
constexpr int kRawDomain = 0, kMemoryDomain = 1, kObjectDomain = 2;  // PyMemAllocatorDomain

inline const auto ask_if_finalizing = Py_IsFinalizing ? Py_IsFinalizing : _Py_IsFinalizing;

inline bool is_finalizing() noexcept { return ask_if_finalizing && ask_if_finalizing(); }

// Not PyGILState_Check(), which always says yes once the process has made a subinterpreter.
inline bool holds_the_gil() noexcept {
  const auto get =
      PyThreadState_GetUnchecked ? PyThreadState_GetUnchecked : _PyThreadState_UncheckedGet;
  void* const running = get ? get() : nullptr;
  return running != nullptr && running == PyGILState_GetThisThreadState();
}

// For a hook that starts a thread after a fork. Some releases of Python count the threads, in order
// to warn of them, only after such hooks. A job that forks on another thread is warned anyway.
template <void (*kStart)()>
void once_fork_has_returned() {
  const auto start = [](void*) {
    kStart();
    return 0;
  };
  const bool is_main_thread = syscall(SYS_gettid) == getpid();
  if (!is_main_thread || Py_AddPendingCall(start, nullptr) != 0) kStart();
}

}  // namespace memwatch
