// The shim's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <thread>

namespace memwatch::threads {

// A thread inherits its maker's mask, and must not take the signals that the job is waiting for.
template <class Work>
void start(Work work) {
  struct SignalsBlocked {
    sigset_t previous;
    SignalsBlocked() noexcept {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
  } const blocked;
  std::thread([work] {
    pthread_setname_np(pthread_self(), "memwatch");
    work();
  }).detach();
}

}  // namespace memwatch::threads
