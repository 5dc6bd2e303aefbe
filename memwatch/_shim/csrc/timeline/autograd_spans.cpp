#include "timeline/autograd_spans.h"

#include <ATen/record_function.h>

#include "timeline/span_stack.h"
#include "torch/autograd.h"

namespace memwatch::spans {
namespace {

using Context = std::unique_ptr<at::ObserverContext>;

// The engine calls this at the end of a pass. If the pass fails, it only destroys it.
struct PassEnd {
  int pass;
  bool is_due = true;

  void report() noexcept {
    if (std::exchange(is_due, false)) end_pass(pass);
  }
  ~PassEnd() { report(); }
};

Context on_node(const at::RecordFunction& node) {
  if (!are_wanted()) return nullptr;
  const int pass = autograd::current_task();
  if (pass < 0) return nullptr;
  if (begin_node(&node, pass, node.forwardThreadId(), node.seqNr())) {
    const std::shared_ptr<PassEnd> end(new PassEnd{pass});
    autograd::queue_callback(autograd::default_engine(), [end] { end->report(); });
  }
  return nullptr;
}

void after_node(const at::RecordFunction& node, at::ObserverContext*) { end_node(&node); }

}  // namespace

void follow_autograd() {
  if (!&autograd::current_task || !&autograd::default_engine || !&autograd::queue_callback) {
    throw std::runtime_error("This torch's autograd cannot be followed. Upgrade memwatch.");
  }
  using Callback = at::RecordFunctionCallback;
  at::addGlobalCallback(Callback(on_node, after_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

}  // namespace memwatch::spans
