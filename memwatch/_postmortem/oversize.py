"""Why one step does not fit: the causes whose verdict is `too large`."""

import math
from collections import Counter
from collections.abc import Iterator

from memwatch._holders import roots
from memwatch._holders.finding import UNKNOWN_PATH, Held
from memwatch._holders.tensors import GRADIENT, PARAMETER, STATE
from memwatch._postmortem import growth, weight_copies
from memwatch._postmortem.evidence import Cause, Evidence, SiteUse, passes_through
from memwatch._record.profile import Site
from memwatch._sizes import format_size
from memwatch._text import plural

_OUTLIER_RATIO = 2.5  # steady growth makes the last step twice the mean
_MIN_VOCABULARY = 8000
_MIN_SEQUENCE = 512


def oversize(evidence: Evidence) -> Iterator[Cause]:
    """The most particular first. The last always applies."""
    for rule in (
        _waiting_graphs,
        outlier,
        _optimizer,
        _growing_cache,
        _large_tensors,
        _unused_graph,
        _copy,
    ):
        yield from (cause for cause in rule(evidence) if cause.size_bytes >= evidence.enough_bytes)
    yield _activations_or_weights(evidence)


def _cause(
    key: str, size_bytes: int, reason: str, holder: str = "", site: Site | None = None
) -> Cause:
    return Cause("too large", key, size_bytes, reason, holder, site)


def _fixed_parts(evidence: Evidence) -> dict[str, int]:
    sizes = evidence.kinds if evidence.sites else evidence.parts
    return {name: size for name in (PARAMETER, GRADIENT, STATE) if (size := sizes.get(name, 0))}


def _batch_bytes(evidence: Evidence) -> int:
    return max(0, evidence.tensor_bytes - sum(_fixed_parts(evidence).values()))


def outlier(evidence: Evidence) -> Iterator[Cause]:
    def key_of(use: SiteUse) -> object:  # a module's line is the same whoever calls the model
        site = use.site
        return (site.stack[-1], site.module, site.phase, site.kind) if site.module else use

    freed_bytes, freed_count = Counter[object](), Counter[object]()
    for use in evidence.sites:
        is_fixed = use.site.kind in (PARAMETER, GRADIENT, STATE) or use.site.phase == "optimizer"
        if not is_fixed and not use.grown_bytes:
            freed_bytes[key_of(use)] += use.ever_bytes - use.site.size_bytes
            freed_count[key_of(use)] += use.ever_count - use.site.count
    means = {key: freed_bytes[key] / count for key, count in freed_count.items() if count >= 3}
    known = [use for use in evidence.sites if key_of(use) in means]
    now = sum(use.site.size_bytes for use in known)
    usual = sum(use.site.count * means[key_of(use)] for use in known)
    # The request alone could be just the largest of the several sizes that its line asks for.
    if now < 1.5 * usual:
        return
    if evidence.asker in known and evidence.asker:
        now, usual = now + evidence.asked_bytes, usual + means[key_of(evidence.asker)]
    if now >= _OUTLIER_RATIO * usual > 0 and 2 * now >= _batch_bytes(evidence):
        reason = (
            f"This step's tensors are {now / usual:.0f} times as large as in earlier steps: "
            f"{format_size(now)} so far, against {format_size(int(usual))}. Its input is an "
            "outlier."
        )
        yield _cause("outlier", int(now - usual), reason)


def _optimizer(evidence: Evidence) -> Iterator[Cause]:
    if not (asker := evidence.asker) or asker.site.phase != "optimizer":
        return
    name, kinds = asker.site.module, evidence.kinds
    weights = kinds[GRADIENT] or kinds[PARAMETER]
    step = "step" if evidence.step_ends[0] else "first step"
    if asker.site.kind == STATE:
        whole = max(kinds[STATE] + evidence.asked_bytes, weights * (2 if "dam" in name else 1))
        reason = (
            f"{name}'s first step was making its optimizer state, which takes about "
            f"{format_size(whole)} beside {format_size(kinds[PARAMETER])} of parameters and "
            f"{format_size(kinds[GRADIENT])} of gradients."
        )
        yield _cause("optimizer state", whole, reason, site=asker.site)
    elif passes_through(asker.site.stack, "/torch/optim/", "_multi_tensor"):
        reason = (
            f"{name}'s {step} uses foreach, which needs a temporary as large as all the trained "
            f"weights, {format_size(weights)}, on top of {format_size(kinds[STATE])} of optimizer "
            "state."
        )
        yield _cause("foreach", max(weights, evidence.enough_bytes), reason, site=asker.site)


def _waiting_graphs(evidence: Evidence) -> Iterator[Cause]:
    """Each line of the model has run several times, and all the graphs are still there."""
    for pile in evidence.piles:
        is_outside_the_model = pile.path.source != roots.CALL and pile.path != UNKNOWN_PATH
        if (
            pile.is_graph
            and is_outside_the_model
            and pile.count >= 2
            and 2 * len(pile.sites) <= len(pile.blocks)
        ):
            reason = (
                f"{plural(pile.count, 'autograd graph')}, of {format_size(pile.size_bytes)} in "
                "all, "
                f"wait for one backward pass in {pile.name}."
            )
            size_bytes = pile.size_bytes - pile.size_bytes // pile.count
            key = "waiting graphs" if evidence.awaits_backward else "idle graphs"
            yield _cause(key, size_bytes, reason, site=pile.main_site)


def _growing_cache(evidence: Evidence) -> Iterator[Cause]:
    for pile, size_bytes, _ in growth.replaced_by_larger(evidence):
        reason = (
            f"{pile.name} grows at each call of the model, as a KV cache does, and now takes "
            f"{format_size(size_bytes)}."
        )
        yield _cause("growing cache", size_bytes, reason, site=pile.main_site)


def _vocabulary(evidence: Evidence) -> int:
    """The height of a tall matrix that is not in every layer, or 0."""
    tall = (
        shape[0]
        for shape, count in evidence.parameter_shapes.items()
        if len(shape) == 2 and count <= 3 and shape[0] >= max(_MIN_VOCABULARY, 4 * shape[1])
    )
    return max(tall, default=0)


def _is_attention(evidence: Evidence, shape: tuple[int, ...], site: Site | None) -> bool:
    if len(shape) < 3 or shape[-1] != shape[-2] or shape[-1] < _MIN_SEQUENCE:
        return False
    names = " ".join([site.module, *(frame.function for frame in site.stack[-2:])]) if site else ""
    if any(word in names.lower() for word in ("attention", "attn", "softmax")):
        return True
    # Or it may be an image, or a sequence that is as long as the model is wide.
    shapes = evidence.parameter_shapes
    is_a_width = len(shape) == 3 and any(shape[-1] in each for each in shapes)
    return not is_a_width and not any(len(each) > 2 for each in shapes)


def _shape_of_the_request(evidence: Evidence, live: list[Held]) -> tuple[int, ...]:
    """A guess from the latest tensors, which are its likely inputs. Empty if there is none."""
    asked, vocabulary = evidence.asked_bytes, _vocabulary(evidence)
    latest = [block.shape for block in sorted(live, key=lambda b: -b.birth)[:8] if block.shape]
    is_in_a_layer = passes_through(evidence.asking_stack[-1:], "/torch/nn/modules/")
    for shape in latest:
        if not is_in_a_layer and asked in (math.prod(shape) * size for size in (1, 2, 4, 8)):
            return shape
    for shape in latest:
        rows = math.prod(shape[:-1])
        if vocabulary and asked in (rows * vocabulary * size for size in (2, 4)):
            return (*shape[:-1], vocabulary)
    for length in (n for shape in latest for n in shape[-3:-1] if n >= _MIN_SEQUENCE):
        if not is_in_a_layer and asked and asked % (2 * length * length) == 0:
            return (asked // (2 * length * length) // 2 or 1, length, length)
    return ()


def _large_tensors(evidence: Evidence) -> Iterator[Cause]:
    live = [
        b for b in evidence.blocks if b.role is None and b.shape not in evidence.parameter_shapes
    ]
    sites = {use.number: use.site for use in evidence.sites}
    asker = evidence.asker.site if evidence.asker else None
    asked = evidence.asked_bytes or evidence.requested_bytes
    tensors = [(block.size_bytes, block.shape or (), sites.get(block.site)) for block in live]
    tensors.append((asked, _shape_of_the_request(evidence, live), asker))
    vocabulary, whole = _vocabulary(evidence), _batch_bytes(evidence) + asked

    logits = [each for each in tensors if vocabulary and each[1][-1:] == (vocabulary,)]
    matrices = [each for each in tensors if _is_attention(evidence, *each[1:])]
    for key, alike in (("logits", logits), ("attention", matrices)):
        if 3 * (size_bytes := sum(size for size, _, _ in alike)) >= whole:
            _, shape, site = max(alike, key=lambda each: each[0])
            what = (
                f"Logits over a vocabulary of {vocabulary:,}, for {math.prod(shape[:-1]):,} "
                "positions,"
                if key == "logits"
                else f"Full attention matrices, of {shape[-1]:,} x {shape[-1]:,} positions,"
            )
            where = f" The largest is made at {site.line}." if site else ""
            reason = (
                f"{what} take "
                f"{format_size(size_bytes)}{' with the request' * (tensors[-1] in alike)}.{where}"
            )
            trains = key == "logits" and evidence.awaits_backward
            yield _cause("logits in training" if trains else key, size_bytes, reason, site=site)
            return
    computed = [each for each in tensors[:-1] if each[2] and each[2].phase]
    size_bytes, _, site = max([tensors[-1], *computed], key=lambda each: each[0])
    if (
        4 * size_bytes >= evidence.ceiling_bytes
        and 3 * size_bytes >= whole
        and (not site or site.kind != PARAMETER)
    ):
        subject = "The request alone is" if size_bytes == asked else "One tensor alone is"
        times = size_bytes / evidence.ceiling_bytes
        share = f"{times:.0%} of the memory" if times < 10 else f"{times:,.0f} times the memory"
        reason = (
            f"{subject} {format_size(size_bytes)}, or {share}{f', at {site.line}' if site else ''}."
        )
        yield _cause("one tensor", max(size_bytes, evidence.enough_bytes), reason, site=site)


def _unused_graph(evidence: Evidence) -> Iterator[Cause]:
    """The model is in eval mode, or no backward pass has been seen or is in sight."""
    has_trained = any(use.site.phase in ("backward", "optimizer") for use in evidence.sites)
    if evidence.is_evaluating or not (evidence.awaits_backward or has_trained):
        size_bytes = sum(pile.size_bytes for pile in evidence.piles if pile.is_graph)
        reason = (
            f"Autograd has saved {format_size(size_bytes)} for a backward pass, and none is in "
            "sight."
        )
        if not evidence.awaits_backward:
            yield _cause("needless graph", size_bytes, reason)


def _copy(evidence: Evidence) -> Iterator[Cause]:
    for name, size_bytes, _ in weight_copies.copies_of_weights(evidence):
        reason = (
            f"{_live_tensors(evidence)} {name} holds a second copy of the weights, of "
            f"{format_size(size_bytes)}, which may be in use."
        )
        yield _cause("copy in use", size_bytes, reason)


def _activation_bytes(evidence: Evidence) -> int:
    kinds = evidence.kinds
    return min(_batch_bytes(evidence), kinds["activations"] + kinds["temporaries"])


def _live_tensors(evidence: Evidence) -> str:
    activations = _activation_bytes(evidence)
    sizes = _fixed_parts(evidence)
    sizes |= {"activations": activations, "other tensors": _batch_bytes(evidence) - activations}
    listed = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items() if size)
    return f"The live tensors are {listed or 'none'}."


def _activations_or_weights(evidence: Evidence) -> Cause:
    fixed, rest_bytes = _fixed_parts(evidence), _batch_bytes(evidence)
    activations, asker, reason = (
        _activation_bytes(evidence),
        evidence.asker,
        _live_tensors(evidence),
    )
    is_for_the_model = asker is not None and asker.site.kind in (PARAMETER, GRADIENT, STATE)
    batch_bytes = rest_bytes + evidence.requested_bytes * (not is_for_the_model)
    if evidence.failed_library:
        return _cause("no room outside", 0, reason)
    if 4 * batch_bytes < evidence.tensor_bytes + evidence.requested_bytes:
        is_trained = GRADIENT in fixed or STATE in fixed or evidence.awaits_backward
        return _cause("trained weights" if is_trained else "weights", sum(fixed.values()), reason)
    plain = (p for p in evidence.piles if p.blocks[0].role is None and not p.is_graph)
    pile = max(plain, key=lambda pile: pile.size_bytes, default=None)
    if evidence.sites and pile and pile.size_bytes > max(activations, evidence.requested_bytes):
        reason += f" Of the others, {format_size(pile.size_bytes)} is held by {pile.name}."
        key = "piled up" if pile.path == UNKNOWN_PATH else "other tensors"
        return _cause(key, pile.size_bytes, reason, pile.path.container, pile.main_site)
    has_graphs = evidence.awaits_backward or any(pile.is_graph for pile in evidence.piles)
    key = "activations" if has_graphs or not evidence.was_searched else "inference"
    return _cause(key, activations or rest_bytes, reason)
