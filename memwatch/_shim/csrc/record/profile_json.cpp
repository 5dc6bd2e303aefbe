#include "record/profile_json.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>

#include "core/ledger.h"
#include "core/sites.h"

namespace memwatch::profile_json {
namespace {

constexpr size_t kMaxRowBytes = 48, kMaxViewBytes = 320 + 7 * kMaxRowBytes;

std::string row_of(std::initializer_list<int64_t> numbers) {
  std::string text;
  for (const int64_t number : numbers) (text += text.empty() ? '[' : ',') += std::to_string(number);
  return text += ']';
}

std::string json_text(std::string_view text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    json += static_cast<unsigned char>(c) < ' ' ? '?' : c;
  }
  return json += '"';
}

// A JSON list of only the items that are used, each of which gets the next index.
struct List {
  std::string json;
  std::unordered_map<uint32_t, int64_t> indices;

  template <class Encode>
  int64_t index_of(uint32_t id, Encode encode) {
    if (const auto found = indices.find(id); found != indices.end()) return found->second;
    const std::string item = encode();
    json += json.empty() ? item : "," + item;
    return indices.emplace(id, indices.size()).first->second;
  }
};

class Tables {
 public:
  // Returns false, and must not be called again, if the site does not fit.
  bool add(SiteId id, size_t max_bytes) {
    std::array<size_t, 4> sizes;
    for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = lists_[i].json.size();
    lists_[kSites].index_of(id, [&] {
      const sites::Site& site = sites::site_of(id);
      return row_of(
          {stack(site.stack), text(site.module), text(site.phase), int(sites::kind_of(id)), id});
    });
    size_t total = 0;
    for (const List& list : lists_) total += list.json.size();
    if (total <= max_bytes) return true;
    for (size_t i = 0; i < sizes.size(); ++i) lists_[i].json.resize(sizes[i]);
    lists_[kSites].indices.erase(id);
    return false;
  }

  int64_t index_of(SiteId site) const {
    const auto& indices = lists_[kSites].indices;
    return indices.at(indices.count(site) ? site : sites::other_of(sites::kind_of(site)));
  }

  std::string json() const {
    return "\"texts\":[" + lists_[kTexts].json + "],\"frames\":[" + lists_[kFrames].json +
           "],\"stacks\":[" + lists_[kStacks].json + "],\"sites\":[" + lists_[kSites].json + "]";
  }

 private:
  enum { kTexts, kFrames, kStacks, kSites };

  int64_t text(sites::TextId id) {
    return lists_[kTexts].index_of(id, [&] { return json_text(sites::text_of(id)); });
  }

  int64_t frame(sites::FrameId id) {
    return lists_[kFrames].index_of(id, [&] {
      const sites::Frame& own = sites::frame_of(id);
      return row_of({text(own.file), own.line, text(own.function), own.is_library});
    });
  }

  int64_t stack(sites::StackId id) {
    if (id == 0) return -1;
    return lists_[kStacks].index_of(id, [&] {
      return row_of({stack(sites::stack_of(id).outer), frame(sites::stack_of(id).frame)});
    });
  }

  std::array<List, 4> lists_;
};

// By the largest share that a site has of any view. Each comes with the room for its rows.
std::vector<std::pair<SiteId, size_t>> by_importance(const std::vector<View>& views) {
  std::map<SiteId, std::pair<double, size_t>> needs;
  for (const View& view : views) {
    double total = 1;
    for (const auto& [site, usage] : view.moment.sites) total += usage.bytes;
    for (const auto& [site, usage] : view.moment.sites) {
      auto& [share, room] = needs[site];
      share = std::max(share, usage.bytes / total), room += kMaxRowBytes;
    }
    if (view.moment.site != kNoSite) needs[view.moment.site].first = 1;
  }
  std::vector<std::pair<SiteId, std::pair<double, size_t>>> order(needs.begin(), needs.end());
  std::stable_sort(order.begin(), order.end(),
                   [](auto& a, auto& b) { return a.second > b.second; });
  std::vector<std::pair<SiteId, size_t>> result;
  for (const auto& [site, need] : order) result.emplace_back(site, need.second);
  return result;
}

std::string encode(const View& view, const Tables& tables) {
  const Moment& moment = view.moment;
  std::map<int64_t, Usage> rows;
  for (const auto& [site, usage] : moment.sites) {
    Usage& row = rows[tables.index_of(site)];
    row.bytes += usage.bytes, row.count += usage.count;
  }
  std::string json =
      "{\"device\":" + json_text(device_name(view.device)) + ",\"name\":" + json_text(view.name) +
      ",\"unix_ns\":" + std::to_string(moment.unix_ns) +
      ",\"step\":" + std::to_string(moment.step) +
      ",\"site\":" + std::to_string(moment.site == kNoSite ? -1 : tables.index_of(moment.site)) +
      ",\"batch\":" + row_of({moment.batch.scaling, moment.batch.fixed}) + ",\"rows\":[";
  for (const auto& [index, row] : rows) json += row_of({index, row.bytes, row.count}) + ",";
  if (!rows.empty()) json.pop_back();
  return json + "]}";
}

}  // namespace

std::string encode(const std::vector<View>& views, size_t max_bytes) {
  Tables tables;
  for (SiteId site = 1; site < sites::kSmallBlocks; ++site) tables.add(site, SIZE_MAX);
  size_t other_bytes = 256 + views.size() * kMaxViewBytes;
  for (const auto& [site, row_bytes] : by_importance(views)) {
    if ((other_bytes += row_bytes) > max_bytes || !tables.add(site, max_bytes - other_bytes)) break;
  }
  std::string json = "{\"format\":\"memwatch-profile\",\"version\":1,\"finished_steps\":" +
                     std::to_string(finished_steps) + "," + tables.json() + ",\"views\":[";
  for (const View& view : views) json += (&view == views.data() ? "" : ",") + encode(view, tables);
  return json + "]}";
}

}  // namespace memwatch::profile_json
