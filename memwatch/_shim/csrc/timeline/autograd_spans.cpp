#include "timeline/autograd_spans.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <mutex>

#include "core/blocks.h"
#include "timeline/span_stack.h"

namespace memwatch::autograd {

// Three functions of torch::autograd, whose header would double the time of the build. They are
// weak, so that a torch without them loses its spans and nothing else.
#define MEMWATCH_IMPORT(name) asm(name) __attribute__((weak, visibility("default")))
int current_pass() MEMWATCH_IMPORT("_ZN5torch8autograd25get_current_graph_task_idEv");
void* default_engine() MEMWATCH_IMPORT("_ZN5torch8autograd6Engine18get_default_engineEv");
void queue_callback(void* engine, std::function<void()> callback)
    MEMWATCH_IMPORT("_ZN5torch8autograd6Engine14queue_callbackESt8functionIFvvEE");

namespace {

using Context = std::unique_ptr<at::ObserverContext>;

// The engine calls this at the end of a pass. If the pass fails, it only destroys it.
struct PassEnd {
  int pass;
  bool is_due = true;

  void report() noexcept {
    if (std::exchange(is_due, false)) spans::end_pass(pass);
  }
  ~PassEnd() { report(); }
};

Context on_node(const at::RecordFunction& node) {
  if (!spans::are_wanted()) return nullptr;
  const int pass = current_pass();
  if (pass < 0) return nullptr;
  if (spans::begin_node(&node, pass, node.forwardThreadId(), node.seqNr())) {
    const std::shared_ptr<PassEnd> end(new PassEnd{pass});
    queue_callback(default_engine(), [end] { end->report(); });
  }
  return nullptr;
}

void after_node(const at::RecordFunction& node, at::ObserverContext*) { spans::end_node(&node); }

struct Step : at::ObserverContext {
  spans::Place place;
  Closure outer = std::exchange(payer.closure, {});
};

// Every optimizer's step runs in a range named like "Optimizer.step#AdamW.step".
Context on_range(const at::RecordFunction& range) {
  constexpr std::string_view kPrefix = "Optimizer.step#";
  const std::string_view name = range.name();
  if (!spans::are_wanted() || name.substr(0, kPrefix.size()) != kPrefix) return nullptr;
  const std::string_view optimizer = name.substr(kPrefix.size(), name.rfind('.') - kPrefix.size());
  auto step = std::make_unique<Step>();
  step->place = spans::enter(labels::intern(optimizer, false), Phase::kOptimizer);
  return step;
}

void after_range(const at::RecordFunction&, at::ObserverContext* context) {
  if (const auto* const step = static_cast<Step*>(context)) {
    payer.closure = step->outer;
    spans::leave(step->place);
  }
}

}  // namespace

void start_following() {
  if (!&current_pass || !&default_engine || !&queue_callback) {
    throw std::runtime_error("This torch's autograd cannot be followed. Upgrade memwatch.");
  }
  static std::once_flag once;
  std::call_once(once, [] {
    using Callback = at::RecordFunctionCallback;
    at::addGlobalCallback(
        Callback(on_node, after_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
    at::addGlobalCallback(Callback(on_range, after_range).scopes({at::RecordScope::USER_SCOPE}));
  });
}

bool is_in_backward() noexcept { return &current_pass && current_pass() >= 0; }
uint64_t next_sequence_number() noexcept { return at::sequence_number::peek(); }
uint64_t thread_id() noexcept { return at::RecordFunction::currentThreadId(); }

}  // namespace memwatch::autograd
