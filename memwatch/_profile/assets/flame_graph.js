// Draws each .flame element of a page. Names come from jobs, so they are only ever set as text.
"use strict";

const KIND_COLORS = {
  parameters: "#8fb8e8",
  gradients: "#c3a6e6",
  "optimizer state": "#7fd1c3",
  activations: "#f5bd6b",
  temporaries: "#f29e8e",
};

function formatSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power && 2)} ${unit}`;
}

function drawFlame(element) {
  const [input, button, found, canvas, hovered] = ["input", "button", "output", "div", ".hovered"].map(
    (selector) => element.querySelector(selector),
  );
  const tree = JSON.parse(element.dataset.tree);
  const share = (bytes) => `${formatSize(bytes)}, ${((100 * bytes) / (tree.value || 1)).toFixed(1)}%`;
  const label = ({ data }) => `${data.name}: ${share(data.value)}${data.file ? ` (${data.file})` : ""}`;
  const matches = (data, term) =>
    term !== "" && `${data.name} ${data.file ?? ""}`.toLowerCase().includes(term.toLowerCase());
  const matching = (data, term) =>
    matches(data, term) ? data.value : data.children.reduce((sum, c) => sum + matching(c, term), 0);

  const chart = d3
    .flamegraph()
    .width(canvas.clientWidth)
    .cellHeight(20)
    .inverted(true)
    .transitionDuration(0)
    .minFrameSize(0.5)
    .resetHeightOnZoom(true)
    .setLabelHandler(label)
    .setSearchMatch((node, term) => matches(node.data, term))
    .setColorMapper((node) => {
      if (node.highlight) return "#f56bd0";
      return KIND_COLORS[node.ancestors().at(-2)?.data.name] ?? "#c8ced6";
    })
    .onHover((node) => (hovered.textContent = label(node)));
  canvas.replaceChildren();
  d3.select(canvas).datum(tree).call(chart);

  button.onclick = () => chart.resetZoom();
  input.oninput = () => {
    const term = input.value.trim();
    chart.search(term);
    found.textContent = term && `Found ${share(matching(tree, term))}`;
  };
  input.oninput();
}

// Each is drawn when it is first shown, and again when its width changes.
addEventListener("DOMContentLoaded", () => {
  const widths = new Map();
  const observer = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      if (target.clientWidth === 0 || widths.get(target) === target.clientWidth) continue;
      widths.set(target, target.clientWidth);
      requestAnimationFrame(() => drawFlame(target));
    }
  });
  document.querySelectorAll(".flame").forEach((element) => observer.observe(element));
});
