#include "core/sites.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <type_traits>

namespace memwatch::sites {
namespace {

constexpr size_t kMaxSites = 1 << 15, kMaxStacks = 1 << 18, kMaxFrames = 1 << 16;
constexpr size_t kMaxTexts = 1 << 16, kMaxTextBytes = 4 << 20;

template <class Item>
std::string_view bytes_of(const Item& item) {
  static_assert(std::has_unique_object_representations_v<Item>);
  return {reinterpret_cast<const char*>(&item), sizeof item};
}
std::string_view bytes_of(std::string_view text) { return text; }

// Id 0 is never given out.
template <class Item, size_t kRoom>
class Table {
 public:
  const Item& operator[](uint32_t id) const noexcept { return slots_[id].item; }

  size_t size() const noexcept { return last_id_; }

  // `keep` makes what is stored of a new item.
  template <class Keep>
  uint32_t intern(const Item& item, Keep keep) {
    size_t place = std::hash<std::string_view>()(bytes_of(item));
    for (; ids_[place %= 2 * kRoom] != 0; ++place) {
      if (bytes_of((*this)[ids_[place]]) == bytes_of(item)) return ids_[place];
    }
    const uint32_t id = last_id_ + 1;
    if (id == kRoom) throw Full();
    slots_[id].item = keep(id);
    last_id_ = id;
    return ids_[place] = id;
  }
  uint32_t intern(const Item& item) {
    return intern(item, [&](uint32_t) { return item; });
  }

 private:
  // An item's defaults need not be zeros, and would then put every table in the library's file.
  union Slot {
    char zeros[sizeof(Item)]{};
    Item item;
  };

  Slot slots_[kRoom]{};
  uint32_t ids_[2 * kRoom]{};
  uint32_t last_id_ = 0;
};

struct Tables {
  Table<std::string_view, kMaxTexts> texts;
  Table<Frame, kMaxFrames> frames;
  Table<Stack, kMaxStacks> stacks;
  Table<Site, kMaxSites> sites;
  std::atomic<Kind> kinds[kMaxSites]{};
  std::atomic<bool> is_wrapper[kMaxFrames]{};
  char characters[kMaxTextBytes]{};
  size_t text_bytes = 0;
};
// Zeros, which take no memory until they are written. If there is no room for them dlopen fails,
// where an allocation that failed in a static initialiser would abort the job.
Tables tables;

[[maybe_unused]] const bool has_first_sites = [] {
  const auto add = [](const char* name, Kind kind) {
    Site site{intern(Stack{0, intern(Frame{0, intern(name), 0, false})})};
    site.first_kind = site.kind_if_kept = kind;
    intern(site);
  };
  for (size_t kind = 0; kind < std::size(kKindNames); ++kind) add("(other)", Kind(kind));
  for (const char* name : {"(small blocks)", "(older blocks)", "(older and small blocks)"}) {
    add(name, Kind::kOther);
  }
  return true;
}();

}  // namespace

TextId intern(std::string_view text) {
  if (text.empty()) return 0;
  return tables.texts.intern(text, [&](TextId) {
    if (tables.text_bytes + text.size() > kMaxTextBytes) throw Full();
    char* const copy = tables.characters + tables.text_bytes;
    tables.text_bytes += text.copy(copy, text.size());
    return std::string_view(copy, text.size());
  });
}

FrameId intern(const Frame& frame) { return tables.frames.intern(frame); }
StackId intern(const Stack& stack) { return tables.stacks.intern(stack); }

SiteId intern(const Site& site) {
  return tables.sites.intern(site,
                             [&](SiteId id) { return tables.kinds[id] = site.first_kind, site; });
}

size_t count() noexcept { return tables.sites.size(); }

std::string_view text_of(TextId text) noexcept { return tables.texts[text]; }
const Frame& frame_of(FrameId frame) noexcept { return tables.frames[frame]; }
const Stack& stack_of(StackId stack) noexcept { return tables.stacks[stack]; }
const Site& site_of(SiteId site) noexcept { return tables.sites[site]; }

Kind kind_of(SiteId site) noexcept { return std::min(tables.kinds[site].load(), Kind::kOther); }

bool is_for_workspaces(SiteId site) noexcept { return tables.kinds[site] == Kind::kWorkspace; }

bool set_kind(SiteId site, Kind kind) noexcept {
  return site >= kFirstOfTheJob && tables.kinds[site].exchange(kind) != kind;
}

void note_kept(SiteId site, Kind kind) noexcept {
  Kind unchanged = site_of(site).first_kind;
  tables.kinds[site].compare_exchange_strong(unchanged, kind);
}

bool scales_with_the_batch(SiteId site) noexcept {
  const Kind kind = tables.kinds[site];
  if (site_of(site).phase == Phase::kOptimizer) return false;
  return kind == Kind::kActivations || kind == Kind::kTemporaries || kind == Kind::kOther;
}

const Frame& users_frame_of(SiteId site) noexcept {
  const StackId innermost = site_of(site).stack;
  StackId stack = innermost;
  while (stack != 0 && frame_of(stack_of(stack).frame).is_library) stack = stack_of(stack).outer;
  return frame_of(stack_of(stack != 0 ? stack : innermost).frame);
}

const Frame& blamed_frame_of(SiteId site) noexcept {
  for (StackId stack = site_of(site).stack; stack != 0; stack = stack_of(stack).outer) {
    const FrameId frame = stack_of(stack).frame;
    if (!frame_of(frame).is_library && !tables.is_wrapper[frame]) return frame_of(frame);
  }
  return users_frame_of(site);
}

void note_wrapper(std::string_view file, int32_t line) noexcept {
  for (FrameId id = 1; id <= tables.frames.size(); ++id) {
    const Frame& frame = frame_of(id);
    if (frame.line == line && text_of(frame.file) == file) tables.is_wrapper[id] = true;
  }
}

std::string line_of(const Frame& frame) {
  if (frame.file == 0) return std::string(text_of(frame.function));
  const std::string_view file = text_of(frame.file);
  return std::string(file.substr(file.rfind('/') + 1)) + ":" + std::to_string(frame.line);
}

std::pair<TextId, Phase> module_of(SiteId id) noexcept {
  const Site& site = site_of(id);
  if (site.scope != 0) return {site.scope, Phase::kScope};
  if (site.phase == Phase::kBackward || site.phase == Phase::kOptimizer) {
    return {site.module, site.phase};
  }
  return {site.module, site.module != 0 ? Phase::kForward : Phase::kNone};
}

}  // namespace memwatch::sites
