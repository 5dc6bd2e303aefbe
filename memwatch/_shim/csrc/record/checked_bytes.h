// A part of the record that is rewritten in place, and so begins with a checksum of the rest.
#pragma once

#include <cstdint>
#include <string>

namespace memwatch {

class CheckedBytes {
 public:
  template <class Plain>
  void add(const Plain& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void add_text(const std::string& text) { bytes_ += text; }

  // zlib's CRC-32. These are too small to be worth a table, or a dependency on zlib's headers.
  std::string sealed() const {
    uint32_t crc = ~0u;
    for (const unsigned char byte : bytes_) {
      crc ^= byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) * 0xEDB88320u);
    }
    crc = ~crc;
    return std::string(reinterpret_cast<const char*>(&crc), sizeof crc) + bytes_;
  }

 private:
  std::string bytes_;
};

}  // namespace memwatch
