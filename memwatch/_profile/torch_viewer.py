"""Sites as a snapshot for torch's memory viewer.

A profile has no addresses, so each site becomes one block, and they lie end to end in one segment.
"""

import pickle
from collections.abc import Sequence
from typing import Any

from memwatch._record.profile import Site

_FIRST_ADDRESS = 1 << 40


def encode(sites: Sequence[Site], device: str) -> bytes:
    """Of a difference, only what grew."""
    number = device.partition(":")[2]
    index = int(number) if number.isdecimal() and len(number) < 4 else 0
    address, blocks, trace = _FIRST_ADDRESS, [], []
    for site in (site for site in sites if site.size_bytes > 0):
        about = ", ".join(filter(None, (site.kind, site.module, site.phase)))
        frames = [{"filename": f"({about})", "line": 0, "name": site.line}]
        frames += (
            {"filename": frame.file, "line": frame.line, "name": frame.function}
            for frame in reversed(site.stack)
        )
        common: dict[str, Any] = {"size": site.size_bytes, "frames": frames}
        state = {"state": "active_allocated", "requested_size": site.size_bytes}
        blocks.append({"address": address, **state, **common})
        trace.append({"action": "alloc", "addr": address, "stream": 0, "time_us": 0, **common})
        address += site.size_bytes
    sizes = ("total_size", "allocated_size", "active_size", "requested_size")
    segment = {
        **{"device": index, "address": _FIRST_ADDRESS, "stream": 0, "segment_type": "large"},
        **{"segment_pool_id": (0, 0), "is_expandable": False, "frames": [], "blocks": blocks},
        **dict.fromkeys(sizes, address - _FIRST_ADDRESS),
    }
    traces = [trace if other == index else [] for other in range(index + 1)]
    snapshot = {"segments": [segment] if blocks else [], "device_traces": traces}
    return pickle.dumps(snapshot, protocol=4)  # the viewer reads no later one
