"""Why one step does not fit: the causes whose verdict is `too large`."""

import re
from collections.abc import Iterator

from memwatch._postmortem.rules import relief
from memwatch._postmortem.rules.cause import TOO_LARGE, Cause, enough_bytes, name_and_type
from memwatch._postmortem.rules.operators import batch_bytes, fixed_parts, large_tensors
from memwatch._record import findings as facts
from memwatch._record.findings import GRADIENT, PARAMETER, STATE, Findings
from memwatch._sizes import format_size
from memwatch._text import plural

_OUTLIER_RATIO = 2.5  # steady growth makes the last step twice the mean
_WIDENING = re.compile(
    r"\.(float|double)\(\)|\.to\((dtype=)?torch\.(float32|float64|float|double)\)"
)


def oversize(findings: Findings) -> Iterator[Cause]:
    """The most particular first. The last always applies."""
    least_bytes = enough_bytes(findings)
    progress = findings.job.progress
    needed_bytes = (progress and progress.needed_bytes) or 0
    # What is only held beside the step must make room for all of it.
    room_bytes = max(least_bytes, needed_bytes - findings.gpu.ceiling_bytes)
    for rule, threshold_bytes in (
        (_waiting_graphs, least_bytes),
        (relief.needless_graph, least_bytes),
        (relief.unread_variables, room_bytes),
        (relief.small_views, room_bytes),
        (relief.idle_models, room_bytes),
        (outlier, least_bytes),
        (_optimizer, least_bytes),
        (_optimizers_history, least_bytes),
        (_widened_weights, least_bytes),
        (_growing_cache, least_bytes),
        (relief.double_precision, least_bytes),
        (relief.copies_of_weights, least_bytes),
        (large_tensors, least_bytes),
        (relief.unoptimized_weights, least_bytes),
        (relief.spent_gradients, room_bytes),
        (relief.resident_tensors, least_bytes),
    ):
        yield from (cause for cause in rule(findings) if cause.size_bytes >= threshold_bytes)
    yield _activations_or_weights(findings)


def concurrency(findings: Findings) -> Iterator[Cause]:
    """Its bytes are those of all the calls but the one that asked."""
    job = findings.job
    kept_bytes = sum(h.size_bytes for h in findings.holders if h.variable and h.growth)
    if job.threads > 1:
        size_bytes = max(0, job.threads_bytes - kept_bytes)
        reason = (
            f"{job.threads:,} threads are at work on the GPU at once, in the same code, and hold "
            f"{format_size(size_bytes)} between them."
        )
        yield Cause(TOO_LARGE, "threads", size_bytes - size_bytes // job.threads, reason)
    for holder in findings.holders:
        if holder.source == facts.TASK and holder.count > 1:
            reason = (
                f"Concurrent coroutines hold {format_size(holder.size_bytes)} while they wait, in "
                f"{plural(holder.count, 'tensor')} such as {holder.name}."
            )
            yield Cause(TOO_LARGE, "coroutines", holder.size_bytes, reason)


def outlier(findings: Findings) -> Iterator[Cause]:
    trend = findings.trend
    now, usual = trend.step_bytes, trend.usual_step_bytes
    # The request alone could be just the largest of the several sizes that its line asks for.
    if now < 1.5 * usual:
        return
    if trend.usual_request_bytes:
        now, usual = now + findings.request.tensor_bytes, usual + trend.usual_request_bytes
    if now >= _OUTLIER_RATIO * usual > 0 and 2 * now >= batch_bytes(findings):
        reason = (
            f"This step's tensors are {now / usual:.0f} times as large as in earlier steps: "
            f"{format_size(now)} so far, against {format_size(usual)}. Its input is an outlier."
        )
        yield Cause(TOO_LARGE, "outlier", now - usual, reason)


def _optimizer(findings: Findings) -> Iterator[Cause]:
    request, kinds = findings.request, findings.gpu.kinds
    origin = request.origin
    if origin.phase != "optimizer":
        return
    parameters, gradients, state = (kinds.get(kind, 0) for kind in (PARAMETER, GRADIENT, STATE))
    weights = gradients or parameters
    is_foreach = any(
        call.startswith("torch.optim.") and "_multi_tensor" in call for call in origin.calls
    )
    if origin.kind == STATE:
        is_adam = origin.passes_through("torch.optim.adam")  # with two values for each weight
        whole = max(state + request.tensor_bytes, 2 * weights if is_adam else 0)
        reason = (
            f"{origin.module} was making its optimizer state, which takes "
            f"{'' if is_adam else 'at least '}{format_size(whole)} beside "
            f"{format_size(parameters)} of parameters and {format_size(gradients)} of gradients."
        )
        size_bytes = max(whole, weights)
        yield Cause(
            TOO_LARGE, "optimizer state", size_bytes, reason, origin=origin, conditions=("state",)
        )
    elif is_foreach:
        reason = (
            f"{origin.module}'s {'step' if findings.job.has_stepped else 'first step'} uses "
            "foreach, which needs a temporary as large as all the trained weights, "
            f"{format_size(weights)}, on top of {format_size(state)} of optimizer state."
        )
        yield Cause(TOO_LARGE, "foreach", max(weights, enough_bytes(findings)), reason)


def _optimizers_history(findings: Findings) -> Iterator[Cause]:
    """Such as the lists that LBFGS keeps of its earlier steps."""
    own = [h for h in findings.holders if h.role is None and h.origin.phase == "optimizer"]
    if 2 * (size_bytes := sum(holder.size_bytes for holder in own)) > findings.gpu.tensor_bytes:
        reason = f"The optimizer at {own[0].origin.place} keeps {format_size(size_bytes)}."
        yield Cause(TOO_LARGE, "optimizer state", size_bytes, reason, origin=own[0].origin)


def _widened_weights(findings: Findings) -> Iterator[Cause]:
    """The weights on the GPU have been cast to a wider type, or are being cast."""
    request, weight_bytes = findings.request, findings.gpu.parts.get(PARAMETER, 0)
    models = (holder for holder in findings.holders if holder.role == PARAMETER)
    origins = [holder.origin for holder in models if 2 * holder.size_bytes >= weight_bytes]
    if request.is_of_a_weight and request.operators[:1] == ["to"]:
        origins.insert(0, request.origin)
    for origin in origins:
        is_widened = any(_WIDENING.search(line.text) for line in origin.lines)
        if is_widened and 2 * weight_bytes >= findings.gpu.tensor_bytes:
            reason = (
                f"The weights, now of {format_size(weight_bytes)}, are cast to a wider type on the "
                f"GPU by the call at {origin.place}."
            )
            is_partial = origin is not request.origin
            yield Cause(
                TOO_LARGE, "upcast", weight_bytes, reason, place=origin.place, is_partial=is_partial
            )


def _waiting_graphs(findings: Findings) -> Iterator[Cause]:
    """Each line of the model has run several times, and all the graphs are still there."""
    for holder in findings.holders:
        is_outside_the_model = holder.source in ("", facts.UNFINISHED)
        if (
            findings.job.may_train
            and is_outside_the_model
            and holder.has_many_calls
            and holder.count > 1
        ):
            reason = (
                f"{plural(holder.count, 'autograd graph')}, of {format_size(holder.size_bytes)} "
                f"in all, wait for one backward pass in {holder.name}."
            )
            size_bytes = holder.size_bytes - holder.size_bytes // holder.count
            yield Cause(TOO_LARGE, "waiting graphs", size_bytes, reason)


def _growing_cache(findings: Findings) -> Iterator[Cause]:
    for holder in (holder for holder in findings.holders if holder.growth == facts.CACHES):
        reason = (
            f"{format_size(holder.size_bytes)} grows at each call of the model, as a KV cache "
            f"does. It is held by {holder.name}."
        )
        yield Cause(TOO_LARGE, "growing cache", holder.size_bytes, reason)


def _activations_or_weights(findings: Findings) -> Cause:
    gpu, job, request = findings.gpu, findings.job, findings.request
    fixed, rest_bytes = fixed_parts(findings), batch_bytes(findings)
    step_bytes = min(rest_bytes, gpu.kinds.get("activations", 0) + gpu.kinds.get("temporaries", 0))
    activation_bytes = min(step_bytes, gpu.kinds.get("activations", 0))
    sizes = fixed | {"activations": activation_bytes, "temporaries": step_bytes - activation_bytes}
    sizes[facts.OTHER_TENSORS] = rest_bytes - step_bytes
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items() if size)
    reason = f"The live tensors are {parts or 'none'}."
    if request.failed_library:
        return Cause(TOO_LARGE, "no room outside", 0, reason)

    is_for_the_model = request.origin.kind in (PARAMETER, GRADIENT, STATE)
    scaling_bytes = rest_bytes + (0 if is_for_the_model else request.size_bytes)
    if 4 * scaling_bytes < gpu.tensor_bytes + request.size_bytes:
        if GRADIENT in fixed or STATE in fixed or job.awaits_backward:
            reason += " A smaller batch helps little."
            conditions = ("state",) if fixed.get(STATE, 0) >= enough_bytes(findings) else ()
            return Cause(TOO_LARGE, "trained weights", 0, reason, conditions=conditions)
        return Cause(TOO_LARGE, "weights", 0, f"{reason} A smaller batch cannot help.")

    has_graphs = job.awaits_backward or any(holder.graph_bytes for holder in findings.holders)
    is_training = job.may_train and (has_graphs or not findings.was_searched)
    key = "activations" if is_training else "inference"
    largest = next((h for h in findings.holders if h.variable and not h.role), None)
    if largest and not is_training and 4 * largest.size_bytes >= rest_bytes:
        reason += f" {format_size(largest.size_bytes)} of that is held by {name_and_type(largest)}."
    if job.progress and (job.progress.needed_bytes or 0) > gpu.ceiling_bytes:
        reason += (
            f" The forward pass got to layer {job.progress.layer:,} of {job.progress.layers:,}, "
            f"and would need {format_size(job.progress.needed_bytes or 0)} by the last."
        )
    if job.checkpointing == facts.IDLE and job.has_grad_mode:
        reason += " Gradient checkpointing was asked for, but does nothing in eval mode."
    size_bytes = step_bytes + request.size_bytes if gpu.kinds else scaling_bytes
    return Cause(TOO_LARGE, key, size_bytes, reason, origin=request.origin)
