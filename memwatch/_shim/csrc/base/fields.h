// Names the members of a struct that Python is to see, which it then gets as a named tuple.
#pragma once

#include <tuple>

// Write it inside the struct. api/conversions.h does the rest.
#define MEMWATCH_FIELDS(...)                               \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  auto fields() const { return std::tie(__VA_ARGS__); }
