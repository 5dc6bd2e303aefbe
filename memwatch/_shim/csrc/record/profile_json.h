// A process's profiles as JSON. docs/record-format.md describes it.
#pragma once

#include <string>
#include <vector>

#include "core/composition.h"

namespace memwatch::profile_json {

struct View {
  int device;
  const char* name;
  Moment moment;
};

// The smallest sites fold into "(other)" until it fits.
std::string encode(const std::vector<View>& views, size_t max_bytes);

}  // namespace memwatch::profile_json
