// Plots each module's error as a multiple of its noise floor, on a logarithmic scale. The modules
// are in the order in which the model computes them.

const MODULE_LIMITS = [2, 4];
const NOT_FINITE = 1e90;

function moduleName([module, kind]) {
  return { media: "the media", input: `the input of ${module}`, output: module, answer: "the logprobs" }[kind];
}

// `outcome` is what the diagnosis found for the case with the id `ownId`.
function modulePlot({ modules: points, module, traced }, ownId) {
  const { width, height, left, right, top } = PLOT;
  const base = height - top;
  // A ratio beyond the axis stands for numbers that are not finite.
  const finite = points.map(([, , ratio]) => ratio).filter((ratio) => ratio < NOT_FINITE);
  const high = Math.ceil(Math.log10(Math.max(10, ...finite)));
  const y = (ratio) => base - ((Math.min(high, Math.log10(Math.max(ratio, 0.12))) + 1) / (high + 1)) * (base - top);
  const slot = (width - left - right) / points.length;
  const rule = (ratio, kind) => shape("line", { class: kind, x1: left, x2: width - right, y1: y(ratio), y2: y(ratio) });
  const powers = Array.from({ length: high + 1 }, (_, power) => power).filter((power) => power % Math.ceil(high / 5) === 0);
  const axes = powers.map((power) => [
    rule(10 ** power, "grid"),
    shape("text", { x: left - 6, y: y(10 ** power) + 4, "text-anchor": "end" }, `${power > 2 ? `1e${power}` : 10 ** power}×`),
  ]);
  const label = (point) => `${moduleName(point)}: ${point[2] < NOT_FINITE ? `${point[3]}×` : "not finite"}`;
  const bar = (point, index) => {
    const level = MODULE_LIMITS.filter((limit) => point[2] > limit).length;
    const box = { x: left + index * slot, y: y(point[2]), width: slot * 0.8, height: base - y(point[2]) };
    return shape("rect", { class: `bar level-${level}`, ...box }, shape("title", {}, label(point)));
  };
  const suspect = points.find(([, , , , isSuspect]) => isSuspect);
  return element(
    "figure",
    { class: "modules" },
    shape(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Each module's error over its floor, by depth" },
      axes,
      points.map(bar),
      rule(MODULE_LIMITS[0], "cursor"),
    ),
    element(
      "figcaption",
      {},
      `Each bar is a layer's error over its noise floor, from ${moduleName(points[0])} to ${moduleName(points.at(-1))}. `,
      "The dashed line is the limit. ",
      suspect && `The fault enters at ${label(suspect)}. `,
      suspect &&
        module &&
        module !== suspect[0] &&
        "That figure is for the layer's whole output. The module named above is a part of the layer, and has a floor and a figure of its own. ",
      traced &&
        (traced === ownId
          ? "The layers were traced in this case."
          : `The layers were traced in the case ${traced}, which fails in the same way.`),
    ),
  );
}
