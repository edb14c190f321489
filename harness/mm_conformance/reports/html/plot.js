// Plots an answer's error at each step against the noise floor, on a logarithmic scale.

const PLOT = { width: 460, height: 170, left: 46, right: 8, top: 8, bottom: 22, mostDots: 128 };

// Return the plot's node, and a function `mark` that moves its cursor to a step. A click on a step
// calls `choose`. The scale fits all answers in `peers`, so that their plots can be compared.
function plot(answer, peers, choose) {
  const { errors, floors } = answer;
  const allFloors = peers.flatMap((peer) => peer.floors);
  const finite = [...peers.flatMap((peer) => peer.errors), ...allFloors].filter((v) => v !== null);
  const low = Math.floor(Math.log10(allFloors.reduce((a, b) => Math.min(a, b)) / 3));
  const high = Math.ceil(Math.log10(finite.reduce((a, b) => Math.max(a, b)) * 1.2));
  const base = PLOT.height - PLOT.bottom;
  const slot = (PLOT.width - PLOT.left - PLOT.right) / errors.length;
  const x = (step) => PLOT.left + (step + 0.5) * slot;
  const y = (value) => {
    const power = value === null ? high : Math.max(low, Math.log10(value));
    return base - ((power - low) / (high - low)) * (base - PLOT.top);
  };

  const axes = [];
  for (let power = low; power <= high; power += Math.ceil((high - low) / 5)) {
    const at = y(10 ** power);
    const label = Math.abs(power) > 3 ? `1e${power}` : String(Number(`1e${power}`));
    axes.push(
      shape("line", { class: "grid", x1: PLOT.left, x2: PLOT.width - PLOT.right, y1: at, y2: at }),
      shape("text", { x: PLOT.left - 6, y: at + 4, "text-anchor": "end" }, label),
    );
  }
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2(errors.length / 8)));
  for (let step = 0; step < errors.length; step += stride) {
    axes.push(shape("text", { x: x(step), y: base + 16, "text-anchor": "middle" }, String(step)));
  }

  const outline = floors.map((floor, step) => `V${y(floor)}H${x(step) + slot / 2}`).join("");
  const cursor = shape("line", { class: "cursor", y1: PLOT.top, y2: base });
  const dot = (error, step) =>
    shape("circle", { class: `level-${levelOf(answer, step)}`, cx: x(step), cy: y(error), r: 3 });
  const node = shape(
    "svg",
    {
      viewBox: `0 0 ${PLOT.width} ${PLOT.height}`,
      role: "img",
      "aria-label": `The ${answer.measure} at each step over the noise floor`,
      click(event) {
        const box = node.getBoundingClientRect();
        const step = (((event.clientX - box.left) / box.width) * PLOT.width - PLOT.left) / slot;
        choose(Math.max(0, Math.min(errors.length - 1, Math.floor(step))));
      },
    },
    axes,
    shape("path", { class: "floor", d: `M${PLOT.left} ${base}${outline}V${base}` }),
    cursor,
    shape("polyline", { points: errors.map((error, step) => `${x(step)},${y(error)}`).join(" ") }),
    errors.length <= PLOT.mostDots && errors.map(dot),
  );
  const what = answer.measure === "gap" ? "distance below the reference's best token" : "error";
  const caption = element("figcaption", {}, `Line: ${what} at each step. Shaded: noise floor.`);
  return {
    node: element("figure", { class: "plot" }, node, caption),
    mark(step) {
      for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(Math.min(step, errors.length - 0.5)));
    },
  };
}
