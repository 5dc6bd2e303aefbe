// Reads the calling thread's Python frames with no GIL.
//
// Only a thread itself changes its frames, and it is here. Each frame keeps its code alive, and the
// names and line table of a code object never change.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/branches.h"
#include "base/python.h"

namespace memwatch::frames {

// Offsets in Python's objects. memwatch/_shim/frame_layout.py gives them, in this order.
struct Layout {
  int64_t top = -1, top_within;                          // in a thread state
  int64_t previous, code, instruction, locals;           // in a frame
  int64_t file, name, first_line, line_table, bytecode;  // in code; no bytecode in Python 3.10
  int64_t bytes_data, ascii_data, text_data;             // in bytes and in strings
};

struct Frame {
  uintptr_t address, code, instruction;
};

// From 3.12, Python puts frames of its own on the stack, with these in place of a file's name.
inline bool is_the_interpreters(std::string_view file) noexcept {
  return file == "<shim>" || file == "__init__";
}

// Every version of Python has an object's type, and a type's name, at these places.
inline const char* class_name_of(uintptr_t object) noexcept {
  return reinterpret_cast<const char* const* const*>(object)[1][3];
}

// With `kIsCareful`, a bad address throws where it would crash. That is for checking a layout.
template <bool kIsCareful>
class Reader {
 public:
  explicit Reader(const Layout& layout) noexcept : at_(layout) {}

  // From the innermost outwards, until `visit` returns false. Some frames are the interpreter's
  // own, and have no code object.
  template <class Visit>
  void walk(void* thread_state, Visit visit) const {
    uintptr_t frame = word(reinterpret_cast<uintptr_t>(thread_state) + at_.top);
    if (likely(at_.top_within >= 0) && likely(frame != 0)) frame = word(frame + at_.top_within);
    // Python 3.10 has an index of 32 bits where later versions have an address.
    const uintptr_t instruction_mask = at_.bytecode < 0 ? UINT32_MAX : UINTPTR_MAX;
    for (; frame != 0; frame = word(frame + at_.previous)) {
      const uintptr_t instruction = word(frame + at_.instruction) & instruction_mask;
      if (unlikely(!visit(Frame{frame, object(frame + at_.code), instruction}))) return;
    }
  }

  bool has_code(const Frame& frame) const {
    return frame.code != 0 && type_of(frame.code) == reinterpret_cast<uintptr_t>(&PyCode_Type);
  }
  uintptr_t first_local(const Frame& frame) const { return object(frame.address + at_.locals); }
  uintptr_t type_of(uintptr_t object) const { return word(object + kType); }

  std::string file_of(uintptr_t code) const { return text(word(code + at_.file)); }
  std::string name_of(uintptr_t code) const { return text(word(code + at_.name)); }
  // The file and the name, each with a zero after it. It allocates nothing, unless `out` does.
  template <class Out>
  void copy_names(uintptr_t code, Out out) const {
    for (const int64_t member : {at_.file, at_.name}) {
      copy_text(word(code + member), out);
      out += '\0';
    }
  }

  int line_of(const Frame& frame) const {
    const uintptr_t table = word(frame.code + at_.line_table);
    const uintptr_t begin = table + at_.bytes_data, end = begin + word(table + kLength);
    const int first = read<int>(frame.code + at_.first_line);
    if (at_.bytecode < 0) return line_in_3_10(begin, end, first, 2 * int32_t(frame.instruction));
    return line_since_3_11(begin, end, first, frame.instruction - frame.code - at_.bytecode);
  }

 private:
  static constexpr int kType = 8, kLength = 16, kTextState = 32;
  static constexpr int64_t kMaxCharacters = 300;

  template <class Plain>
  static Plain read(uintptr_t address) {
    // The kernel copies a signal set in before it finds that there is no such way to change one.
    if (kIsCareful &&
        (address < 4096 ||
         (syscall(SYS_rt_sigprocmask, -1, address & ~7, 0, 8) != 0 && errno == EFAULT))) {
      throw std::runtime_error("a frame points outside the process");
    }
    Plain value;
    std::memcpy(&value, reinterpret_cast<const void*>(address), sizeof value);
    return value;
  }
  static uintptr_t word(uintptr_t address) { return read<uintptr_t>(address); }
  // From Python 3.14, a frame's references have tags in their low bits.
  static uintptr_t object(uintptr_t address) { return word(address) & ~uintptr_t{3}; }

  std::string text(uintptr_t string) const {
    std::string result;
    copy_text(string, result);
    return result;
  }

  // In UTF-8. Of a long one, the end, which is where a path has its file's name.
  template <class Out>
  void copy_text(uintptr_t string, Out& result) const {
    const auto state = read<uint8_t>(string + kTextState);
    const int width = state >> 2 & 7;
    const bool is_compact = state & 32, is_ascii = state & 64;
    if (!is_compact) return append(result, '?');  // a subclass of str
    const uintptr_t data = string + (is_ascii ? at_.ascii_data : at_.text_data);
    const auto length = read<int64_t>(string + kLength);
    for (int64_t i = std::max<int64_t>(0, length - kMaxCharacters); i < length; ++i) {
      const uintptr_t at = data + i * width;
      append(result, width == 1   ? read<uint8_t>(at)
                     : width == 2 ? read<uint16_t>(at)
                                  : read<uint32_t>(at));
    }
  }

  template <class Out>
  static void append(Out& utf8, uint32_t character) {
    if (character == 0) character = '?';
    if (character >= 0xD800 && character < 0xE000) character = 0xFFFD;  // a path's stray byte
    const int more = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    utf8 += char((more == 0 ? 0 : 0xFF80 >> more) | character >> 6 * more);
    for (int i = more - 1; i >= 0; --i) utf8 += char(0x80 | (character >> 6 * i & 0x3F));
  }

  // Pairs of a length of bytecode and a change of line.
  static int line_in_3_10(uintptr_t entry, uintptr_t end, int line, int64_t offset) {
    for (; entry + 1 < end && offset >= 0; entry += 2) {
      offset -= read<uint8_t>(entry);
      if (const auto change = read<int8_t>(entry + 1); change != -128) line += change;
    }
    return line;
  }

  // Only an entry's first byte has its top bit set. It holds a form and a length of bytecode.
  static int line_since_3_11(uintptr_t entry, uintptr_t end, int line, int64_t offset) {
    for (; entry < end && offset >= 0; ++entry) {
      const auto head = read<uint8_t>(entry);
      if (head < 0x80) continue;
      offset -= 2 * ((head & 7) + 1);
      const int form = head >> 3 & 15;
      if (form == 11 || form == 12) line += form - 10;
      if (form == 13 || form == 14) line += signed_varint(entry + 1, end);
    }
    return line;
  }

  static int signed_varint(uintptr_t at, uintptr_t end) {
    uint64_t value = 0;
    for (int shift = 0; at < end && shift < 32; shift += 6) {
      const auto byte = read<uint8_t>(at++);
      value |= uint64_t{byte & 63u} << shift;
      if (!(byte & 64)) break;
    }
    return value & 1 ? -int(value >> 1) : int(value >> 1);
  }

  const Layout& at_;
};

// The innermost `count` frames as text, for Python to compare with what it knows of them.
inline std::string describe(const Layout& layout, int count) {
  const Reader<true> reader(layout);
  std::string text;
  int steps = 0;
  reader.walk(PyGILState_GetThisThreadState(), [&](const Frame& frame) {
    if (reader.has_code(frame) && !is_the_interpreters(reader.file_of(frame.code))) {
      text += reader.file_of(frame.code) + ":" + std::to_string(reader.line_of(frame)) + " " +
              reader.name_of(frame.code) + " " + std::to_string(reader.first_local(frame)) + "\n";
      --count;
    }
    return count > 0 && ++steps < 100;
  });
  return text;
}

}  // namespace memwatch::frames
