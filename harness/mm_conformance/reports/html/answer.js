// Draws one answer: its tokens, a plot of their errors, and the tokens that the target and the
// reference rank best at the chosen step.

// A token's mark gets stronger each time its error exceeds one of these multiples of the noise
// floor.
const LEVELS = [2, 5];

// Return the error at a step as a multiple of the noise floor.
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
  return element("span", { class: "legend" }, "Error over the noise floor: ", samples, "▸ first bad step, ▲ worst step");
}

// Return a table of the target's and the reference's best tokens at a step, with their logprobs.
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
  else caption += `${answer.measure} ${times(ratio)} the floor`;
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

// Return the first step at which a check fails, or null if no failing check names a step.
function firstFlaw(answer) {
  const flawed = answer.flaws.map(([step]) => step).filter((step) => step !== null);
  return flawed.length ? Math.min(...flawed) : null;
}

function worstStep(answer) {
  return answer.tokens.reduce((worst, _, step) => (ratioAt(answer, step) > ratioAt(answer, worst) ? step : worst), 0);
}

// Return a node for each target's answer to one request, or undefined for a target with no answer.
// Choosing a step in one node chooses the same step in all of them.
function answerViews(answers) {
  const peers = answers.filter(Boolean);
  const views = answers.map((answer) => answer && answerView(answer, peers, chooseAll));
  function chooseAll(step) {
    for (const view of views) view?.choose(step);
  }
  const flaws = peers.map(firstFlaw).filter((step) => step !== null);
  const height = (answer) => ratioAt(answer, worstStep(answer)) || 0;
  const starkest = peers.reduce((a, b) => (height(b) > height(a) ? b : a), peers[0]);
  if (starkest) chooseAll(flaws.length ? Math.min(...flaws) : worstStep(starkest));
  return views.map((view) => view?.node);
}

// Return the node that shows one answer, and a function `choose` that moves the node to a step.
// `peers` are all targets' answers to the request, and `chooseAll` moves them all to a step.
function answerView(answer, peers, chooseAll) {
  const pieces = answer.tokens.map((id) => spelt(answer.pieces[id]));
  if (answer.flaws.some(([step]) => step === pieces.length) || !pieces.length) pieces.push("(end)");
  const marks = [
    [firstFlaw(answer), "first-flaw", "the first bad one"],
    [answer.tokens.length ? worstStep(answer) : null, "worst", "the worst"],
  ];
  const marksAt = (step, part) => marks.filter(([at]) => at === step).map((mark) => mark[part]);
  const panel = element("div", { class: "candidates", "aria-live": "polite" });
  const chart = answer.tokens.length ? plot(answer, peers, chooseAll) : null;
  const buttons = pieces.map((piece, step) =>
    element(
      "button",
      {
        type: "button",
        class: ["token", `level-${levelOf(answer, step)}`, ...marksAt(step, 1)].join(" "),
        title: [`Step ${step}`, ...marksAt(step, 2)].join(", "),
        tabindex: -1,
        click: () => chooseAll(step),
        keydown(event) {
          const to = moved(event, step, pieces.length, "ArrowLeft", "ArrowRight");
          if (to === undefined) return;
          chooseAll(to);
          buttons[to].focus();
        },
      },
      piece,
    ),
  );
  let current = null;

  function choose(step) {
    current?.removeAttribute("aria-current");
    current?.setAttribute("tabindex", -1);
    current = filled(buttons[Math.min(step, buttons.length - 1)], { tabindex: 0 }, []);
    if (step < buttons.length) current.setAttribute("aria-current", "true");
    const isOver = step > answer.tokens.length;
    panel.replaceChildren(isOver ? element("p", {}, `Step ${step}: the answer has ended`) : candidates(answer, step));
    chart?.mark(step);
  }

  const node = element(
    "div",
    { class: "answer" },
    element("div", { class: "tokens", role: "group", "aria-label": "The answer's tokens" }, buttons),
    element("p", { class: "aside split" }, legend(), element("span", {}, answer.figure)),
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
  return { node, choose };
}
