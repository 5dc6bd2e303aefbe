#include "timeline/perfetto.h"

#include <algorithm>

namespace memwatch {
namespace {

// memwatch/_record/timelines.py looks for this at the end of the first packet.
constexpr std::string_view kFormat = "memwatch timeline, format 1";

// Field numbers and enum values, from perfetto_trace.proto.
namespace in_packet {
enum { kTime = 8, kSequence = 10, kEvent = 11, kInterned = 12, kFlags = 13, kTrack = 60 };
enum { kStateIsCleared = 1, kNeedsState = 2 };
}  // namespace in_packet
namespace in_event {
enum { kCategoryId = 3, kArgument = 4, kType = 9, kNameId = 10, kTrack = 11 };
enum { kCategory = 22, kName = 23, kCount = 30 };
enum { kBegin = 1, kEnd = 2, kInstant = 3, kCounter = 4 };
}  // namespace in_event
namespace in_track {
enum { kId = 1, kName = 2, kParent = 5, kCounter = 8, kOrdering = 11, kRank = 12, kAbout = 14 };
enum { kByRank = 3 };
}  // namespace in_track
namespace in_counter {
enum { kUnit = 3, kAxis = 7 };
enum { kCount = 2, kBytes = 3 };
}  // namespace in_counter
namespace in_interned {
enum { kCategories = 1, kNames = 2, kArgumentNames = 3 };
enum { kId = 1, kText = 2 };
}  // namespace in_interned
namespace in_argument {
enum { kNameId = 1, kNumber = 4, kText = 6 };
}

constexpr uint64_t kGpuCategory = kSpanPhases;
// With this, the title and its padding each have a length of one byte.
constexpr size_t kTitleBytes = 100;

}  // namespace

// Low sequence ids are Perfetto's own.
Perfetto::Perfetto(uint64_t seed, std::string_view title)
    : sequence_(static_cast<uint32_t>(seed) >> 1 | 1 << 8), root_(seed >> 9), last_track_(root_) {
  add_root(title);
  for (uint32_t phase = 1; phase < kSpanPhases; ++phase) {
    intern(in_interned::kCategories, phase, kPhaseNames[phase]);
  }
  intern(in_interned::kCategories, kGpuCategory, "gpu");
}

template <class Fill>
void Perfetto::packet(Fill fill) {
  out_.message(1, [&] {
    out_.number(in_packet::kSequence, sequence_);
    fill();
  });
}

template <class Fill>
void Perfetto::event(TrackId track, int64_t time_ns, int type, Fill fill) {
  packet([&] {
    out_.number(in_packet::kTime, time_ns);
    if (type != in_event::kCounter) out_.number(in_packet::kFlags, in_packet::kNeedsState);
    out_.message(in_packet::kEvent, [&] {
      out_.number(in_event::kType, type);
      out_.number(in_event::kTrack, track);
      fill();
    });
  });
}

// Plain tracks, not Perfetto's processes and threads: it would fold ranks that have the same PID.
template <class Fill>
Perfetto::TrackId Perfetto::describe(std::string_view name, int rank, Fill fill) {
  packet([&] {
    out_.message(in_packet::kTrack, [&] {
      out_.number(in_track::kId, ++last_track_);
      out_.number(in_track::kParent, root_);
      out_.text(in_track::kName, name);
      out_.number(in_track::kRank, rank);
      fill();
    });
  });
  return last_track_;
}

std::string Perfetto::first_packet(std::string_view title) {
  const size_t pending = bytes().size();
  add_root(title);
  std::string added(bytes().substr(pending));
  out_.cut_to(pending);
  return added;
}

void Perfetto::add_root(std::string_view title) {
  title = title.substr(0, kTitleBytes);
  packet([&] {
    out_.number(in_packet::kFlags, in_packet::kStateIsCleared);
    out_.message(in_packet::kTrack, [&] {
      out_.number(in_track::kId, root_);
      out_.text(in_track::kName, title);
      out_.number(in_track::kOrdering, in_track::kByRank);
      out_.text(in_track::kAbout, std::string(kTitleBytes - title.size(), ' ').append(kFormat));
    });
  });
}

Perfetto::TrackId Perfetto::add_track(std::string_view name, int rank) {
  return describe(name, rank, [] {});
}

Perfetto::TrackId Perfetto::add_counter(std::string_view name, int rank, std::string_view axis,
                                        bool in_bytes) {
  return describe(name, rank, [&] {
    out_.message(in_track::kCounter, [&] {
      out_.number(in_counter::kUnit, in_bytes ? in_counter::kBytes : in_counter::kCount);
      out_.text(in_counter::kAxis, axis);
    });
  });
}

void Perfetto::count(TrackId track, int64_t time_ns, int64_t value) {
  event(track, time_ns, in_event::kCounter, [&] { out_.number(in_event::kCount, value); });
}

void Perfetto::begin(TrackId track, int64_t time_ns, Label label, Phase phase, bool on_gpu) {
  if (label >= interned_labels_.size()) interned_labels_.resize(label + 1);
  if (!interned_labels_[label]) intern(in_interned::kNames, label + 1, labels::text_of(label));
  interned_labels_[label] = true;
  event(track, time_ns, in_event::kBegin, [&] {
    out_.number(in_event::kNameId, label + 1);
    out_.number(in_event::kCategoryId, static_cast<uint64_t>(phase));
    if (on_gpu) out_.number(in_event::kCategoryId, kGpuCategory);
  });
}

void Perfetto::end(TrackId track, int64_t time_ns, const Arguments& arguments) {
  intern_names(arguments);
  event(track, time_ns, in_event::kEnd, [&] { annotate(arguments); });
}

void Perfetto::instant(TrackId track, int64_t time_ns, std::string_view name,
                       std::string_view category, const Arguments& arguments) {
  intern_names(arguments);
  event(track, time_ns, in_event::kInstant, [&] {
    out_.text(in_event::kName, name);
    out_.text(in_event::kCategory, category);
    annotate(arguments);
  });
}

void Perfetto::intern(uint32_t table, uint64_t id, std::string_view text) {
  packet([&] {
    out_.number(in_packet::kFlags, in_packet::kNeedsState);
    out_.message(in_packet::kInterned, [&] {
      out_.message(table, [&] {
        out_.number(in_interned::kId, id);
        out_.text(in_interned::kText, text);
      });
    });
  });
}

void Perfetto::intern_names(const Arguments& arguments) {
  auto& names = argument_names_;
  for (const Argument& argument : arguments) {
    if (std::find(names.begin(), names.end(), argument.name) != names.end()) continue;
    names.emplace_back(argument.name);
    intern(in_interned::kArgumentNames, names.size(), argument.name);
  }
}

void Perfetto::annotate(const Arguments& arguments) {
  const auto& names = argument_names_;
  for (const Argument& argument : arguments) {
    out_.message(in_event::kArgument, [&] {
      const auto found = std::find(names.begin(), names.end(), argument.name);
      out_.number(in_argument::kNameId, found - names.begin() + 1);
      if (argument.text.empty()) {
        out_.number(in_argument::kNumber, argument.number);
      } else {
        out_.text(in_argument::kText, argument.text);
      }
    });
  }
}

}  // namespace memwatch
