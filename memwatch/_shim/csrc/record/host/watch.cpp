#include "record/host/watch.h"

#include "core/events.h"
#include "record/host/account_json.h"
#include "record/kernel_files.h"

namespace memwatch::host {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxWorkersListed = 8, kMaxWorkerFileBytes = 32 << 10;
constexpr const char* kWorkerStart = R"({"format":"memwatch-worker","version":1,)";

// Its name is predictable, so another user may have put anything there.
std::string read_worker_file(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
  struct stat status;
  if (file < 0) return "";
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid() ||
      status.st_size > off_t{kMaxWorkerFileBytes}) {
    close(file);
    return "";
  }
  const std::string text = kernel_files::read_and_close(file);
  return text.rfind(kWorkerStart, 0) == 0 ? text : "";
}

// Soon enough for a job that starts to take 4 GiB a second.
std::chrono::milliseconds delay_after(const Look& look, bool is_moving, bool may_rest) {
  const std::chrono::milliseconds to_the_limit(look.headroom() / (4 * kMiB));
  if (is_moving) return std::clamp(to_the_limit / 8, 50ms, 500ms);
  const int64_t shared_room = look.shared_folder_bytes - look.shared_folder_used_bytes;
  const bool has_room = to_the_limit > 4s && shared_room > 8192 * kMiB;
  return may_rest && has_room ? 2s : std::clamp(to_the_limit, 100ms, 500ms);
}

}  // namespace

Watch::Watch(const Options& options)
    : options_(options), accountant_(options.limits, options.is_worker, options.inherited_bytes) {
  profile_.place = options.profile;
  // A forked worker starts with nothing, and may have grown a good deal by its first look.
  if (options.inherited_bytes > 0) climb_.add(Look{}, accountant_.interior());
}

std::string Watch::worker_path(pid_t pid, int64_t start_ticks) const {
  return options_.worker_prefix + std::to_string(pid) + "-" + std::to_string(start_ticks) +
         ".worker";
}

// A launcher is not, nor a small job on a host that others have filled. In a cgroup, whatever fills
// it may get this process killed.
bool Watch::is_the_one_to_tell(const Look& look) const {
  const bool has_grown = look.total() >= climb_.first_bytes() + kLeastGrowthBytes;
  if (look.source == Look::kHost) return has_grown && look.total() >= look.limit_bytes / 20;
  const bool has_filled =
      look.source == Look::kCgroup && look.used_bytes >= first_used_bytes_ + kLeastGrowthBytes;
  return has_grown || (has_filled && !accountant_.processes().has_accounts_below());
}

// Holders are looked for on the way up, since there may be no time at the top, and since two
// searches show which holder is growing. A worker cannot see how near its job is to the limit.
bool Watch::should_search(const Look& look) {
  const int64_t grown = look.total() - climb_.first_bytes();
  if (grown < next_search_bytes_) return false;
  if (options_.is_worker) {
    if (grown < std::max(kLeastGrowthBytes / 2, look.limit_bytes / 64)) return false;
    next_search_bytes_ = grown + grown / 2;
  } else {
    if (!look.is_past(0.5) || !is_the_one_to_tell(look)) return false;
    next_search_bytes_ = grown + look.limit_bytes / 8;
  }
  return true;
}

// The kernel counts a kill before its victim has ended, and chooses the largest process. Returns
// whether it has killed a worker.
bool Watch::note_kills(const Look& look, bool must_read) {
  if (options_.is_worker || (!must_read && look.ended.empty())) return false;
  const std::string text = kernel_files::text_of(options_.kill_counter);
  const int64_t count = kernel_files::number_after("\n" + text, "\noom_kill ");
  if (kill_count_ != kUnknown && count > kill_count_) count_rose_at_ = Clock::now();
  kill_count_ = count;
  if (look.ended.empty() || Clock::now() > count_rose_at_ + 2s) return false;
  // A stranger's kill in the same cgroup may fall together with a worker's own end.
  const bool was_pressed = last_.is_past(0.5) || last_.source == Look::kSetting;
  if (!was_pressed) return false;
  count_rose_at_ = {};
  const auto is_smaller = [](const Member& a, const Member& b) {
    return a.anonymous_bytes < b.anonymous_bytes;
  };
  killed_pid_ = std::max_element(look.ended.begin(), look.ended.end(), is_smaller)->pid;
  return true;
}

std::string Watch::encode_look(const Look& look) {
  json::Object object = account_json::of_usage(look, climb_, accountant_.interior());
  account_json::add_limit(look, rates_, object);
  std::vector<const Member*> workers;
  for (const auto& [pid, member] : accountant_.processes().members()) {
    if (member.is_own && pid != getpid()) workers.push_back(&member);
  }
  object.add_number("worker_count", workers.size());
  std::sort(workers.begin(), workers.end(),
            [](auto* a, auto* b) { return a->private_bytes() > b->private_bytes(); });
  workers.resize(std::min(workers.size(), kMaxWorkersListed));
  std::vector<std::string> items;
  for (const Member* worker : workers) {
    const std::string usage = read_worker_file(worker_path(worker->pid, worker->start_ticks));
    has_workers_notes_ |= usage.find(R"("notes":{)") != std::string::npos;
    items.push_back(account_json::of_worker(*worker, usage));
  }
  return object.add_json("workers", json::list(items)).json();
}

std::string Watch::encode_account(const Given& given, const std::string& latest,
                                  bool is_last) const {
  const char* const why = host_spaces::why_heap_is_not_sampled;
  return json::Object()
      .add_text("format", "memwatch-host")
      .add_number("version", 1)
      .add_json("process", given.process)
      .add_flag("has_exited", is_last)
      .add_flag("has_warned", has_rung_)
      .add_text("kill_counter", options_.kill_counter)
      .add_number("kill_count", kill_count_)
      .add_number("killed_pid", killed_pid_)
      .add_number("peak_bytes", peak_bytes_)
      .add_text("why_unsampled", why != nullptr ? why : "")
      .add_json("notes", given.notes)
      .add_json("latest", latest)
      .add_json("worst", worst_)
      .json();
}

// The record warns of a folder that cannot be written.
void Watch::write(const std::string& account, bool is_urgent) {
  if (mkdir(options_.folder.c_str(), 0777) == 0 && options_.folder_mode != 0) {
    chmod(options_.folder.c_str(), options_.folder_mode);
  }
  // As in memwatch/_record/reader.py: another user's link could lead to this user's own files.
  struct stat folder;
  if (lstat(options_.folder.c_str(), &folder) != 0) return;
  if (S_ISLNK(folder.st_mode) && folder.st_uid != 0 && folder.st_uid != geteuid()) return;
  replace_file(options_.account, account);
  if (options_.is_worker) return;
  using namespace host_spaces;
  profile_.update({kPinned, kHeap, kLargeTensors}, is_urgent, Clock::now() - started_);
}

Watch::Outcome Watch::look(const Given& given, bool is_last) {
  if (is_last && options_.is_worker) {
    unlink(options_.account.path.c_str());  // its parent's account has what matters of it
    return {};
  }
  const Look& look = accountant_.look();
  if (first_used_bytes_ == kUnknown) first_used_bytes_ = look.used_bytes;
  rates_.add(Clock::now(), look.used_bytes);
  climb_.add(look, accountant_.interior());
  const auto differs_from = [&](const Look& earlier) {
    const int64_t used_change = look.is_past(0.5) ? look.used_bytes - earlier.used_bytes : 0;
    return std::max(std::abs(look.total() - earlier.total()), std::abs(used_change)) >= look.step();
  };
  if (differs_from(last_)) moved_at_ = Clock::now();
  // A worker cannot see how near its job is to the limit, and a timeline shows each look.
  const bool may_rest = Clock::now() > moved_at_ + 10s && !options_.is_worker && !events::is_on;
  Outcome outcome{delay_after(look, differs_from(last_), may_rest)};

  const int64_t share = options_.is_worker ? 64 : 16;
  const int64_t threshold = std::clamp(look.limit_bytes / share, 32 * kMiB, 8192 * kMiB / share);
  if (!is_last && accountant_.interior().steer_sampler(look.anonymous_bytes, threshold)) {
    outcome.requests |= kFollowObjects;
  }
  if (!is_last && should_search(look)) outcome.requests |= kSearch;
  const bool may_ring = !options_.is_worker && !is_last;
  const bool is_near_limit =
      may_ring && is_the_one_to_tell(look) && alarm_.rings_for_limit(look, rates_);
  const bool rings = is_near_limit || (may_ring && alarm_.rings_for_shared_folder(look));
  if (rings) last_rang_for_folder_ = !is_near_limit;
  has_rung_ |= rings;

  const bool is_due = rings || is_last || given.edition != written_edition_ ||
                      differs_from(written_) || Clock::now() >= written_at_ + 2s;
  const bool has_lost_a_worker = note_kills(look, is_due);
  if (rings || has_lost_a_worker) outcome.requests |= kWarn;
  for (const Member& ended : look.ended) unlink(worker_path(ended.pid, ended.start_ticks).c_str());
  for (size_t part = 0; part < look.parts.size(); ++part) {
    events::add_incident(events::Event::kHostPart, part, look.parts[part]);
  }
  peak_bytes_ = std::max(peak_bytes_, std::max(look.total(), last_.total()) + look.spike_bytes);
  last_ = look;
  if (!is_due && !has_lost_a_worker) return outcome;

  written_ = look;
  written_at_ = Clock::now();
  written_edition_ = given.edition;
  const int64_t least_growth = options_.is_worker ? kLeastGrowthBytes / 2 : kLeastGrowthBytes;
  has_file_ |= (given.has_record && !options_.is_worker) || (outcome.requests & kWarn) ||
               look.total() >= climb_.first_bytes() + least_growth;
  if (options_.is_worker) {
    if (!has_file_) return outcome;
    json::Object usage = account_json::of_usage(look, climb_, accountant_.interior());
    outcome.account = kWorkerStart + usage.add_json("notes", given.notes).json().substr(1);
  } else {
    const bool had_workers_notes = has_workers_notes_;
    const std::string latest = encode_look(look);
    // Workers can fill the memory before they have searched it, and the verdict is then due again.
    const bool knows_more = has_rung_ && !last_rang_for_folder_ && has_workers_notes_ &&
                            !had_workers_notes && look.is_past(0.5);
    if (knows_more) outcome.requests |= kWarn;
    // Only another alarm replaces the look that found /dev/shm full, since that may empty again.
    const bool is_highest = look.total() + look.step() > highest_bytes_;
    const bool is_worst = rings || knows_more || (is_highest && !last_rang_for_folder_);
    // A kill frees the very memory that the verdict is about.
    if (is_worst && (killed_pid_ == 0 || worst_.empty())) worst_ = latest;
    highest_bytes_ = std::max(highest_bytes_, look.total());
    outcome.account = encode_account(given, latest, is_last);
  }
  if (has_file_) write(outcome.account, rings || is_last);
  return outcome;
}

std::string Watch::describe_briefly() {
  const auto in_mib = [](int64_t bytes) { return std::to_string(bytes / kMiB) + " MiB"; };
  const std::string text = in_mib(last_.used_bytes) + " of " + in_mib(last_.limit_bytes) + " used";
  LineUsage largest;
  for (const auto& [key, line] : accountant_.interior().lines()) {
    if (line.bytes > largest.bytes) largest = line;
  }
  if (largest.bytes == 0) return text;
  return text + ", " + in_mib(largest.bytes) + " by " +
         sites::line_of(sites::users_frame_of(largest.site));
}

}  // namespace memwatch::host
