// The little of Python's C API that the shim calls. It is declared here so that the build needs
// none of Python's headers, and all but two names are the same in every version from 3.10 on.
#pragma once

#include <sys/types.h>

extern "C" {
#pragma GCC visibility push(default)

struct PythonObject;
struct PythonMethod {
  const char* name;
  PythonObject* (*call)(PythonObject* self, PythonObject* argument);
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

void* PyType_GetSlot(PythonObject* type, int slot);
PythonObject* PyCapsule_New(void* pointer, const char* name, void (*destroy)(PythonObject*));
void* PyCapsule_GetPointer(PythonObject*, const char* name);
int PyList_Append(PythonObject* list, PythonObject* item);
PythonObject* PyTuple_New(ssize_t size);
PythonObject* PyCFunction_NewEx(PythonMethod*, PythonObject* self, PythonObject* module);
PythonObject* PyLong_FromSsize_t(ssize_t);
ssize_t PyLong_AsSsize_t(PythonObject*);
void Py_IncRef(PythonObject*);
void Py_DecRef(PythonObject*);

[[gnu::weak]] void* _PyThreadState_UncheckedGet();  // up to Python 3.12
[[gnu::weak]] void* PyThreadState_GetUnchecked();
[[gnu::weak]] int _Py_IsFinalizing();  // up to Python 3.12
[[gnu::weak]] int Py_IsFinalizing();
void* PyGILState_GetThisThreadState();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* state);

#pragma GCC visibility pop
}

namespace memwatch {

constexpr int kFreeSlot = 52;        // Py_tp_dealloc
constexpr int kPropertiesSlot = 73;  // Py_tp_getset

inline bool is_finalizing() noexcept {
  const auto ask = Py_IsFinalizing ? Py_IsFinalizing : _Py_IsFinalizing;
  return ask && ask();
}

// Not PyGILState_Check(), which always says yes once the process has made a subinterpreter.
inline bool holds_the_gil() noexcept {
  const auto get =
      PyThreadState_GetUnchecked ? PyThreadState_GetUnchecked : _PyThreadState_UncheckedGet;
  void* const running = get ? get() : nullptr;
  return running != nullptr && running == PyGILState_GetThisThreadState();
}

}  // namespace memwatch
