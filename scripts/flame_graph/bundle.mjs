// Writes d3-flame-graph and what it uses of D3 as one script, and their licences beside it.
import { readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const outfile = "../../memwatch/_profile/assets/d3-flame-graph.min.js";
const contents = `export { default as flamegraph } from "d3-flame-graph";
export { select } from "d3-selection";`;
const banner = "/*! d3-flame-graph (Apache-2.0, Martin Spier) and D3 (ISC, Mike Bostock) */";
const { metafile } = await build({
  stdin: { contents, resolveDir: "." },
  outfile,
  banner: { js: banner },
  globalName: "d3",
  bundle: true,
  minify: true,
  metafile: true,
});

const used = Object.entries(metafile.outputs[outfile].inputs).filter(([, it]) => it.bytesInOutput);
const folders = new Set(used.flatMap(([path]) => path.match(/^node_modules\/[^/]+/) ?? []));
const licences = [...folders].sort().map((folder) => {
  const { name, version } = JSON.parse(readFileSync(`${folder}/package.json`));
  return `=== ${name} ${version} ===\n\n${readFileSync(`${folder}/LICENSE`, "utf8")}`;
});
writeFileSync(outfile.replace("min.js", "licences.txt"), licences.join("\n"));
