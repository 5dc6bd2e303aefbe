// The shim runs on whichever libstdc++ Python has loaded. That may be far older than the compiler,
// as Anaconda's is, so the shim must need nothing from it that torch does not. A test checks that.
#include <cxxabi.h>

#include <exception>

namespace memwatch {

// g++ 14 and later call this when an exception reaches a noexcept function. The compiler declares
// it too, and so it is defined under another name.
[[noreturn, gnu::used]] void call_terminate(void* exception) noexcept asm("__cxa_call_terminate");

void call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);  // so that its message is printed
  std::terminate();
}

}  // namespace memwatch
