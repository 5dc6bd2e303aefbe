// How the supported releases of torch differ. MEMWATCH_TORCH is 211 for torch 2.11.
#pragma once

// For the last parameter or argument of a method that gained it in torch 2.11.
#if MEMWATCH_TORCH >= 211
#define MEMWATCH_SINCE_2_11(...) , __VA_ARGS__
#else
#define MEMWATCH_SINCE_2_11(...)
#endif

// An autograd node keeps any Python object that it is given, and can be read without one.
#define MEMWATCH_NODES_KEEP_OBJECTS (MEMWATCH_TORCH >= 213)

namespace memwatch {

// Getting or setting a device's memory fraction makes that device current, and asks the driver.
constexpr bool kFractionSetsTheDevice = MEMWATCH_TORCH < 210;
// A capture that fails neither ends its routing nor drops its reference to its pool.
constexpr bool kFailedCaptureKeepsItsPool = MEMWATCH_TORCH <= 212;

// The allocator takes any routing for a capture, and so asserts on releasing a pool during one.
#ifdef MEMWATCH_HAS_markCaptureBegin
constexpr bool kRoutingBlocksRelease = false;
#else
constexpr bool kRoutingBlocksRelease = true;
#endif

}  // namespace memwatch
