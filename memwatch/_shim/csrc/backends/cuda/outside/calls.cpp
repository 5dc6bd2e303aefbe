// Measures torch's calls that take GPU memory outside its allocator, or give some back.
//
// torch calls each through a slot of its library's offset table, which gets a wrapper. That needs
// no CUPTI, whose one subscriber torch.profiler or Nsight must be.
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstring>
#include <tuple>

#include "api/bridge.h"
#include "backends/cuda/outside/meter.h"
#include "base/branches.h"
#include "base/loaded_libraries.h"

namespace memwatch::cuda::outside {
namespace {

std::atomic<uint64_t> seen[1 << 10];

// A kernel is loaded at its first launch, and a communicator connects at its first use.
// A key that is taken for an earlier one, or is measured twice, does no harm.
[[gnu::always_inline]] inline bool is_first_use(uintptr_t key) noexcept {
  const uint64_t bit = key * 0x9e3779b97f4a7c15 >> 48;
  std::atomic<uint64_t>& word = seen[bit / 64];
  if (likely(word.load(std::memory_order_relaxed) >> bit % 64 & 1)) return false;
  word |= uint64_t{1} << bit % 64;
  return true;
}

#if defined(__x86_64__)
constexpr bool kCanCallUnboundSlots = true;
#else
constexpr bool kCanCallUnboundSlots = false;  // Arm's linker finds the slot by a register
#endif

enum class When { kAlways, kFirstLaunch, kFirstCollective };

// One for each function, which `kId` tells apart. They all return a status.
template <int kId, When kWhen, class... Arguments>
class Wrapper {
 public:
  static void install(const LoadedLibrary& torchs, const char* symbol, const char* name,
                      Measurement::Change change = Measurement::kTakes) {
    torchs.for_each_call_slot([&](const ImportSlot& slot) {
      if (std::strcmp(slot.name, symbol) != 0) return;
      slot_ = slot.address;
      name_ = name;
      change_ = change;
      original_ = __atomic_load_n(slot_, __ATOMIC_ACQUIRE);
      is_bound_ = !torchs.contains(original_);
      if (is_bound_ || kCanCallUnboundSlots)
        torchs.replace(slot_, original_, reinterpret_cast<void*>(call));
    });
  }

 private:
  [[gnu::hot]] static int call(Arguments... arguments) {
    if (unlikely(is_due(arguments...))) return measure(arguments...);
    return original()(arguments...);
  }

  template <class First, class... Rest>
  static bool is_due([[maybe_unused]] First first, [[maybe_unused]] Rest... rest) noexcept {
    if constexpr (kWhen == When::kFirstLaunch) {
      return is_first_use(reinterpret_cast<uintptr_t>(first));
    } else if constexpr (kWhen == When::kFirstCollective) {
      const auto communicator = std::get<sizeof...(rest) - 2>(std::tuple(rest...));
      return is_first_use(reinterpret_cast<uintptr_t>(communicator) + kId);
    }
    return true;
  }

  static auto original() noexcept {
    return reinterpret_cast<int (*)(Arguments...)>(original_.load(std::memory_order_relaxed));
  }

  // Until its first call, a slot leads to the linker, which finds the function just as it would
  // have without the shim, and writes it into the slot. Such a slot is writable.
  [[gnu::noinline]] static int measure(Arguments... arguments) {
    const Measurement measurement(name_, change_);
    const int status = original()(arguments...);
    void* const found = __atomic_load_n(slot_, __ATOMIC_ACQUIRE);
    if (found != reinterpret_cast<void*>(call) && !is_bound_.exchange(true)) {
      original_ = found;
      __atomic_store_n(slot_, reinterpret_cast<void*>(call), __ATOMIC_RELEASE);
    }
    return status;
  }

  static inline void** slot_;
  static inline const char* name_;
  static inline Measurement::Change change_;
  static inline std::atomic<void*> original_;
  static inline std::atomic<bool> is_bound_{false};
};

// The libraries' headers are not needed for these. A pointer stands for any, and an int for an
// enum.
using Pointer = void*;
struct NcclId {
  char bytes[128];
};

template <int kId, class... Arguments>
using Always = Wrapper<kId, When::kAlways, Arguments...>;
// Each dim3 is passed in two registers. As two integers, it stays in them.
template <int kId>
using Launch = Wrapper<kId, When::kFirstLaunch, Pointer, uint64_t, uint32_t, uint64_t, uint32_t,
                       Pointer, size_t, Pointer>;
// After two buffers and a count come its enums, and then the communicator and the stream.
template <int kId, class... Enums>
using Collective =
    Wrapper<kId, When::kFirstCollective, Pointer, Pointer, size_t, Enums..., Pointer, Pointer>;

void wrap_calls(const LoadedLibrary& torchs) {
  constexpr auto kGivesBack = Measurement::kGivesBack;
  Launch<1>::install(torchs, "cudaLaunchKernel", "kernels");
  Launch<2>::install(torchs, "__cudaLaunchKernel", "kernels");
  Always<3, Pointer>::install(torchs, "cublasCreate_v2", "cuBLAS");
  Always<4, Pointer>::install(torchs, "cudnnCreate", "cuDNN");
  Always<5, int, int, Pointer, Pointer, int64_t, int64_t, int, Pointer, int64_t, int64_t, int,
         int64_t, Pointer, int>::install(torchs, "cufftXtMakePlanMany", "cuFFT");
  Always<6, int>::install(torchs, "cufftDestroy", "cuFFT", kGivesBack);
  Always<7, Pointer, int, NcclId, int>::install(torchs, "ncclCommInitRank", "NCCL");
  Always<8, Pointer, int, NcclId, int, Pointer>::install(torchs, "ncclCommInitRankConfig", "NCCL");
  Always<9, Pointer, int, int, int, Pointer, Pointer>::install(torchs, "ncclCommInitRankScalable",
                                                               "NCCL");
  Always<10, Pointer, int, int, Pointer, Pointer>::install(torchs, "ncclCommSplit", "NCCL");
  Always<11, Pointer>::install(torchs, "ncclCommDestroy", "NCCL", kGivesBack);
  Collective<12, int, int>::install(torchs, "ncclAllReduce", "NCCL");
  Collective<13, int, int>::install(torchs, "ncclReduceScatter", "NCCL");
  Collective<14, int>::install(torchs, "ncclAllGather", "NCCL");
}

// Call once CUDA is initialised, and without the GIL, which a thread in the linker may be waiting
// for.
void measure_outside_torch(std::vector<std::string> uuids) {
  start(std::move(uuids));
  static std::atomic<bool> is_wrapped{false};
  if (is_wrapped.exchange(true)) return;
  loaded_libraries::walk([](const dl_phdr_info& info) {
    const LoadedLibrary library(info);
    if (library.has_in_path("/libtorch_cuda.so")) wrap_calls(library);
    return true;
  });
}

MEMWATCH_EXPORT(measure_outside_torch, measure_outside_torch, api::Gil::kReleased);

}  // namespace
}  // namespace memwatch::cuda::outside
