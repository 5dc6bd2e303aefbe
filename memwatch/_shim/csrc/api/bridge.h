// Makes plain C++ functions into built-ins of the module that memwatch/_shim/library.py loads.
//
//   MEMWATCH_EXPORT(close_scope, close_scope, Gil::kHeld);
//
// Python then calls shim.close_scope(scope), with positional arguments. api/conversions.h lists the
// types. std::bad_alloc becomes MemoryError, std::system_error OSError, and any other exception
// MemwatchError.
#pragma once

#include <cxxabi.h>

#include <tuple>
#include <type_traits>
#include <utility>

#include "api/conversions.h"
#include "base/python.h"

#define MEMWATCH_EXPORT(name, function, gil)                                    \
  api::Export export_of_##name(                                                 \
      #name, [](PythonObject*, PythonObject* const* arguments, ssize_t count) { \
        return api::call_from_python(#name, function, gil, arguments, count);   \
      })

namespace memwatch::api {

// Hold the GIL for a brief call, since winning it back can take 5 ms. Release it for a call that
// may wait for torch, the GPU or a disk. Such a function must touch no Python object.
enum class Gil { kHeld, kReleased };

// The exports form a list, which is made while the library loads and allocates nothing.
struct Export {
  Export(const char* name, decltype(PythonMethod::call) call) noexcept
      : method{name, call, kFastCall, nullptr}, previous(std::exchange(last, this)) {}

  PythonMethod method;
  Export* const previous;
  static inline Export* last = nullptr;
};

// A Python function that a thread of the shim's own calls.
class Callback {
 public:
  // Call with the GIL. Returns false for None, which leaves nothing to call.
  bool set(PythonObject* function) noexcept;
  // Takes the GIL. Not noexcept, since a finalizing Python ends the thread by unwinding its stack.
  void call() const;

 private:
  PythonObject* function_ = nullptr;
};

// Sets Python's exception from the C++ exception that is being handled.
void translate_exception();
void check_argument_count(const char* name, ssize_t wanted, ssize_t given);

// In a braced list, the arguments are converted in their order.
template <class... Values, size_t... kIndices>
std::tuple<Values...> convert_arguments([[maybe_unused]] PythonObject* const* arguments,
                                        std::index_sequence<kIndices...>) {
  return std::tuple<Values...>{from_python<Values>(arguments[kIndices])...};
}

// Not in a destructor: PyEval_RestoreThread may end the thread by unwinding its stack.
inline void take_gil_back(void*& released) {
  if (released != nullptr) PyEval_RestoreThread(std::exchange(released, nullptr));
}

template <class Result, class... Parameters>
PythonObject* call_from_python(const char* name, Result (*function)(Parameters...), Gil gil,
                               PythonObject* const* arguments, ssize_t count) {
  void* released = nullptr;
  try {
    check_argument_count(name, sizeof...(Parameters), count);
    auto values = convert_arguments<std::decay_t<Parameters>...>(
        arguments, std::index_sequence_for<Parameters...>());
    if (gil == Gil::kReleased) released = PyEval_SaveThread();
    if constexpr (std::is_void_v<Result>) {
      std::apply(function, std::move(values));
      take_gil_back(released);
      return Object::sharing(&_Py_NoneStruct).release();
    } else {
      const Result result = std::apply(function, std::move(values));
      take_gil_back(released);
      return to_python(result).release();
    }
  } catch (abi::__forced_unwind&) {
    throw;  // Python is ending this thread
  } catch (...) {
    take_gil_back(released);
    translate_exception();
    return nullptr;
  }
}

}  // namespace memwatch::api
