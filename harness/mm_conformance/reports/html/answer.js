// One answer: its tokens, their plot, and both sides' candidates for the chosen one.

// Multiples of the noise floor, above which a token gets the next mark.
const LEVELS = [2, 5];

function ratioAt(answer, step) {
  return answer.errors[step] === null ? Infinity : answer.errors[step] / answer.floors[step];
}

function levelOf(answer, step) {
  return LEVELS.filter((level) => ratioAt(answer, step) > level).length;
}

const spelt = (piece) => piece.replaceAll("\n", "↵").replaceAll("\t", "⇥") || "∅";
const logprob = (thousandths) => (thousandths === null ? "not finite" : (thousandths / 1000).toFixed(3));

function legend() {
  const labels = [`up to ${LEVELS[0]}×`, `up to ${LEVELS[1]}×`, "more"];
  const samples = labels.map((label, level) => element("span", { class: `token level-${level}` }, label));
  return element("span", { class: "legend" }, "Error over the noise floor: ", samples);
}

function candidates(answer, step) {
  const chosen = answer.tokens[step];
  const token = (id) =>
    element(
      "td",
      { class: id === chosen ? "chosen" : "" },
      element("code", {}, spelt(answer.pieces[id]).replace(/^ +| +$/g, (s) => "·".repeat(s.length))),
    );
  const figure = (text) => element("td", { class: "number" }, text);
  const [ours = [], logprobs, expected] = (answer.target ?? []).map((table) => table[step]);
  const [theirs, theirLogprobs] = answer.reference.map((table) => table[step]);

  function targetCells(rank) {
    if (rank >= ours.length) {
      return [rank || chosen === undefined ? element("td", {}) : token(chosen), figure(""), figure("")];
    }
    const known = logprobs[rank] !== null && expected[rank] !== null;
    const off = logprobs[rank] - expected[rank];
    const difference = known ? (off > 0 ? "+" : "") + logprob(off) : "";
    return [token(ours[rank]), figure(logprob(logprobs[rank])), figure(difference)];
  }

  const ratio = ratioAt(answer, step);
  let caption = `Step ${step}: `;
  if (chosen === undefined) caption += "the answer has ended";
  else if (!Number.isFinite(ratio)) caption += `the ${answer.measure} is not finite`;
  else caption += `${answer.measure} ${answer.errors[step]}, ${times(ratio)} the floor`;
  const titles = ["Target", "logprob", "off by", "Reference", "logprob"];
  const title = (text, n) => element("th", { scope: "col", class: n % 3 ? "number" : "" }, text);
  const row = (id, rank) =>
    element("tr", {}, targetCells(rank), token(id), figure(logprob(theirLogprobs[rank])));
  return element(
    "table",
    {},
    element("caption", {}, caption),
    element("thead", {}, element("tr", {}, titles.map(title))),
    element("tbody", {}, theirs.map(row)),
  );
}

function answerView(answer, peers) {
  const flawed = answer.flaws.map(([step]) => step).filter((step) => step !== null);
  const pieces = answer.tokens.map((id) => spelt(answer.pieces[id]));
  if (flawed.includes(pieces.length) || !pieces.length) pieces.push("(end)");
  const first = flawed.length ? Math.min(...flawed) : null;
  const panel = element("div", { class: "candidates", "aria-live": "polite" });
  const chart = answer.tokens.length ? plot(answer, peers, choose) : null;
  const buttons = pieces.map((piece, step) =>
    element(
      "button",
      {
        type: "button",
        class: `token level-${levelOf(answer, step)}${step === first ? " first-flaw" : ""}`,
        title: `Step ${step}${step === first ? ", the first bad one" : ""}`,
        tabindex: -1,
        click: () => choose(step),
        keydown(event) {
          const to = moved(event, step, pieces.length, "ArrowLeft", "ArrowRight");
          if (to !== undefined) choose(to).focus();
        },
      },
      piece,
    ),
  );
  let current = null;

  function choose(step) {
    current?.removeAttribute("aria-current");
    current?.setAttribute("tabindex", -1);
    current = filled(buttons[step], { "aria-current": "true", tabindex: 0 }, []);
    panel.replaceChildren(candidates(answer, step));
    chart?.mark(step);
    return current;
  }

  const worse = (worst, _, step) => (ratioAt(answer, step) > ratioAt(answer, worst) ? step : worst);
  choose(first ?? answer.tokens.reduce(worse, 0));
  const whole = answer.error === null ? "" : `Error ${answer.error}, noise floor ${answer.floor}`;
  return element(
    "div",
    { class: "answer" },
    element("div", { class: "tokens", role: "group", "aria-label": "The answer's tokens" }, buttons),
    element("p", { class: "aside split" }, legend(), element("span", {}, whole)),
    element("div", { class: "step" }, chart?.node, panel),
    answer.referenceText !== null &&
      element("p", { class: "text" }, element("b", {}, "Reference's answer: "), answer.referenceText),
    answer.flaws.length > 0 &&
      element(
        "details",
        {},
        element("summary", {}, `Checks that fail: ${answer.flaws.length}`),
        element("ul", {}, answer.flaws.map(([, text]) => element("li", {}, sentence(text)))),
      ),
  );
}
