#include "core/labels.h"

#include <deque>
#include <mutex>
#include <unordered_map>

#include "base/fork.h"

namespace memwatch::labels {
namespace {

constexpr size_t kRoomForScopes = 50'000;
constexpr size_t kRoom = 150'000;

struct Table {
  SpinLock<LockRank::kLabels> lock;
  std::deque<std::string> texts{"(no module)",  "graph capture",
                                "graph replay", "graph replay (layer times overwritten)",
                                "backward",     "(other)"};
  std::unordered_map<std::string_view, Label> by_text{{texts[kNoModule], kNoModule},
                                                      {texts[kOthers], kOthers}};
};
Table& table = *new Table;

const ForkHandler fork_handler(
    LockRank::kLabels, [] { table.lock.lock(); }, [](bool) { table.lock.unlock(); });

}  // namespace

Label intern(std::string_view text, bool is_scope) {
  text = text.substr(0, kMaxBytes);
  std::lock_guard guard(table.lock);
  if (const auto found = table.by_text.find(text); found != table.by_text.end()) {
    return found->second;
  }
  if (table.texts.size() >= (is_scope ? kRoomForScopes : kRoom)) return kOthers;
  const Label label = table.texts.size();
  return table.by_text[table.texts.emplace_back(text)] = label;
}

const std::string& text_of(Label label) noexcept {
  std::lock_guard guard(table.lock);
  return table.texts[label];
}

}  // namespace memwatch::labels
