// The little of Python's C API that the shim calls. It is declared here so that the build needs
// none of Python's headers, and all but one name are the same in every version from 3.10 on.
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

void* PyType_GetSlot(PythonObject* type, int slot);
PythonObject* PyCapsule_New(void* pointer, const char* name, void (*destroy)(PythonObject*));
void* PyCapsule_GetPointer(PythonObject*, const char* name);
int PyList_Append(PythonObject* list, PythonObject* item);
PythonObject* PyTuple_New(ssize_t size);
PythonObject* PyCFunction_NewEx(PythonMethod*, PythonObject* self, PythonObject* module);
PythonObject* PyLong_FromSsize_t(ssize_t);
ssize_t PyLong_AsSsize_t(PythonObject*);
PythonObject* PyObject_GetAttrString(PythonObject*, const char* name);
const char* PyUnicode_AsUTF8AndSize(PythonObject*, ssize_t* size);
void Py_IncRef(PythonObject*);
void Py_DecRef(PythonObject*);

PythonObject* PyThreadState_GetFrame(void* state);
PythonObject* PyFrame_GetBack(PythonObject* frame);
PythonObject* PyFrame_GetCode(PythonObject* frame);
int PyFrame_GetLineNumber(PythonObject* frame);

void PyErr_Fetch(PythonObject**, PythonObject**, PythonObject**);
void PyErr_Restore(PythonObject*, PythonObject*, PythonObject*);
int PyGC_Disable();
int PyGC_Enable();

[[gnu::weak]] void* _PyThreadState_UncheckedGet();  // up to Python 3.12
[[gnu::weak]] void* PyThreadState_GetUnchecked();
int PyGILState_Ensure();
void PyGILState_Release(int state);
void* PyGILState_GetThisThreadState();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* state);

#pragma GCC visibility pop
}

namespace memwatch {

constexpr int kPropertiesSlot = 73;  // Py_tp_getset

// Not PyGILState_Check(), which always says yes once the process has made a subinterpreter.
inline bool holds_the_gil() noexcept {
  const auto get =
      PyThreadState_GetUnchecked ? PyThreadState_GetUnchecked : _PyThreadState_UncheckedGet;
  void* const running = get ? get() : nullptr;
  return running != nullptr && running == PyGILState_GetThisThreadState();
}

}  // namespace memwatch
