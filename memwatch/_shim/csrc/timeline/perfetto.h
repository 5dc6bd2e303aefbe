// Perfetto's trace packets. docs/timeline.md describes how they are used.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/labels.h"
#include "timeline/proto.h"

namespace memwatch {

class Perfetto {
 public:
  using TrackId = uint64_t;

  struct Argument {
    std::string_view name;
    int64_t number = 0;
    std::string_view text = {};  // is the value, unless it is empty
  };
  using Arguments = std::vector<Argument>;

  // Every id in the trace follows from `seed`, so that files with different seeds can be joined.
  Perfetto(uint64_t seed, std::string_view title);

  // It names the track that holds all others, and is of one size whatever the title. Perfetto
  // ignores a second name, so a new one is written over the first.
  std::string first_packet(std::string_view title);
  // Lower ranks come first. Counters with the same `axis` share one.
  TrackId add_track(std::string_view name, int rank);
  TrackId add_counter(std::string_view name, int rank, std::string_view axis, bool in_bytes);

  void count(TrackId track, int64_t time_ns, int64_t value);
  void begin(TrackId track, int64_t time_ns, Label label, Phase phase, bool on_gpu);
  void end(TrackId track, int64_t time_ns, const Arguments& arguments);
  void instant(TrackId track, int64_t time_ns, std::string_view name, std::string_view category,
               const Arguments& arguments);

  // Whole packets, for the caller to write and clear.
  std::string_view bytes() const { return out_.bytes(); }
  void clear() { out_.cut_to(0); }

 private:
  void add_root(std::string_view title);
  template <class Fill>
  void packet(Fill fill);
  template <class Fill>
  void event(TrackId track, int64_t time_ns, int type, Fill fill);
  template <class Fill>
  TrackId describe(std::string_view name, int rank, Fill fill);
  void intern(uint32_t table, uint64_t id, std::string_view text);
  void intern_names(const Arguments& arguments);
  void annotate(const Arguments& arguments);

  Proto out_;
  const uint32_t sequence_;
  const TrackId root_;
  TrackId last_track_;
  std::vector<bool> interned_labels_;
  std::vector<std::string> argument_names_;
};

}  // namespace memwatch
