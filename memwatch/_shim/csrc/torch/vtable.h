// Looks at virtual tables, as the Itanium C++ ABI lays them out on every Linux compiler.
#pragma once

#include <cstddef>
#include <cstring>

namespace memwatch::vtable {

// The entries before the first method: the offset to the object's top, and its type_info.
constexpr size_t kPrefixSlots = 2;

template <class Object>
void* const* of(const Object& object) noexcept {
  void* const* table;
  std::memcpy(&table, static_cast<const void*>(&object), sizeof table);
  return table;
}

template <class Method>
size_t slot_of(Method method) noexcept {
  // The first word is the offset in bytes, plus one on x86; the division drops the one.
  size_t words[2];
  static_assert(sizeof method == sizeof words);
  std::memcpy(words, &method, sizeof words);
  return words[0] / sizeof(void*);
}

template <class Base>
size_t slot_count() noexcept {
  struct Extended : Base {
    virtual void one_more() = 0;
  };
  return slot_of(&Extended::one_more);
}

}  // namespace memwatch::vtable
