// Builds nbmonitor/static/dashboard.js. With --check, fails if the committed file differs.
import { readFile, writeFile } from "node:fs/promises";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const here = new URL(".", import.meta.url);
const target = new URL("../nbmonitor/static/dashboard.js", here);

async function bundle(entry, options = {}) {
  const { outputFiles } = await build({
    absWorkingDir: fileURLToPath(here),
    entryPoints: [entry],
    bundle: true,
    minify: true,
    write: false,
    legalComments: "none",
    target: ["chrome111", "firefox115", "safari16.4"],
    ...options,
  });
  return outputFiles[0].text;
}

const licence = await readFile(new URL("node_modules/uplot/LICENSE", here), "utf8");
const script = await bundle("src/main.ts", {
  globalName: "nbmonitor",
  define: { STYLES: JSON.stringify(await bundle("src/styles/index.css")) },
  banner: { js: `/*! nbmonitor (MIT licence). Includes uPlot:\n\n${licence.trim()}\n*/` },
});

if (/<\/script|<!--/i.test(script)) {
  throw new Error("The bundle holds text that would end an inline script.");
}
if (!process.argv.includes("--check")) {
  await writeFile(target, script);
} else if (script !== (await readFile(target, "utf8")).replaceAll("\r\n", "\n")) {
  console.error("nbmonitor/static/dashboard.js is out of date. Run `npm run build` in js/.");
  process.exitCode = 1;
}
