"""The flame graph in Chromium: in the report, in a file of its own and in a notebook."""

import json

import pytest

from memwatch._profile.profile import Profile
from memwatch._record.profile import decode
from memwatch._report.page import write_page
from memwatch._report.survey import survey
from tests.profile.test_stored import CPU, SAMPLE
from tests.support import write_ended
from tests.timeline.perfetto_ui import chromium

NAME = "</script><img src=x onerror=alert(1)>'\"&amp;{{7*7}}(["
CONTENT = SAMPLE.read_text().replace("AdamW", json.dumps(NAME)[1:-1])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["report", "file", "notebook"])
def test_it_zooms_and_searches_offline_and_names_stay_text(records, tmp_path, form):
    path, peak = tmp_path / "page.html", Profile._of(decode(CONTENT.encode())[1])
    if form == "report":
        write_ended(records, CPU).with_suffix(".profile").write_text(CONTENT)
        write_page(survey([records], lambda _: None), path)
    elif form == "file":
        peak.save(path)
    else:
        path.write_text(peak._repr_html_())

    with chromium() as page:
        requests, faults = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", faults.append), page.on("console", faults.append)
        page.goto(path.as_uri())
        flame = (page.frame_locator("iframe") if form == "notebook" else page).locator(".flame")

        def box(name):
            return flame.locator(f"g[name={json.dumps(name)}]").first

        def has_share(name, share):
            flame.locator(f"g[name={json.dumps(name)}] rect[width]").first.wait_for()
            whole = float(box("all").get_attribute("width"))
            return float(box(name).get_attribute("width")) == pytest.approx(share * whole, abs=1)

        assert has_share("optimizer state", 43_809_448 / peak.total_bytes)
        box(f"{NAME} (optimizer)").hover()
        assert flame.locator(".hovered").inner_text() == f"{NAME} (optimizer): 41.78 MiB, 27.0%"
        box("optimizer state").click()
        assert has_share("optimizer state", 1)
        flame.get_by_role("button").click()
        assert has_share("parameters", 25_063_680 / peak.total_bytes)
        flame.get_by_role("searchbox").fill("}}([")
        assert flame.locator("output").inner_text() == "Found 41.78 MiB, 27.0%"
        assert flame.locator("rect[fill='#f56bd0']").count() == 1
        assert (page.locator("img").count(), flame.locator("img").count()) == (0, 0)
        assert (len(requests), faults) == (1, [])
