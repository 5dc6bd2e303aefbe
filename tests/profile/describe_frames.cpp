#include "base/frames.h"

extern "C" const char* describe(const memwatch::frames::Layout* layout, int count) {
  static std::string text;
  try {
    text = memwatch::frames::describe(*layout, count);
  } catch (const std::exception&) {
    text.clear();
  }
  return text.c_str();
}
