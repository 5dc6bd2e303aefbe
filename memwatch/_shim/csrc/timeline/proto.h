// Protobuf's wire format, as far as a trace needs it. torch does not export its own copy's symbols.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace memwatch {

class Proto {
 public:
  [[gnu::always_inline]] void number(uint32_t field, uint64_t value) {
    add_pair(field << 3, value);
  }

  void text(uint32_t field, std::string_view value) {
    add_pair(field << 3 | kHasLength, value.size());
    size_ += value.copy(room_for(value.size()), value.size());
  }

  // `fill` adds the inner message's fields.
  template <class Fill>
  [[gnu::always_inline]] void message(uint32_t field, Fill fill) {
    add_pair(field << 3 | kHasLength, 0);
    const size_t start = size_;
    fill();
    if (size_ - start < 0x80) {
      buffer_[start - 1] = size_ - start;
    } else {
      set_long_length(start);
    }
  }

  std::string_view bytes() const { return {buffer_.data(), size_}; }
  void cut_to(size_t size) { size_ = size; }

 private:
  static constexpr uint32_t kHasLength = 2;
  static constexpr size_t kLongestVarint = 10;

  static char* varint(char* place, uint64_t value) {
    for (; value >= 0x80; value >>= 7) *place++ = value | 0x80;
    *place++ = value;
    return place;
  }

  char* room_for(size_t size) {
    if (size_ + size > buffer_.size()) buffer_.resize(2 * (size_ + size));
    return buffer_.data() + size_;
  }

  [[gnu::always_inline]] void add_pair(uint32_t tag, uint64_t value) {
    char* const start = room_for(2 * kLongestVarint);
    size_ += varint(varint(start, tag), value) - start;
  }

  // One byte was left for it, just before `start`.
  void set_long_length(size_t start) {
    char length[kLongestVarint];
    const size_t extra = varint(length, size_ - start) - length - 1;
    room_for(extra);
    std::memmove(&buffer_[start + extra], &buffer_[start], size_ - start);
    std::memcpy(&buffer_[start - 1], length, extra + 1);
    size_ += extra;
  }

  std::vector<char> buffer_;
  size_t size_ = 0;
};

}  // namespace memwatch
