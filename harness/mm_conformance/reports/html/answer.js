// Draws one answer: its tokens, a plot of their errors, and the tokens that the target and the
// reference rank best at the chosen step.

// A token's mark gets stronger each time its error exceeds one of these multiples of the noise
// floor.
const LEVELS = [2, 5];

// Return the error at a step as a multiple of the noise floor.
function ratioAt(answer, step) {
  return answer.ratios[step] === null ? Infinity : answer.ratios[step];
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

// Return a heading for a step, and a table each of the target's and the reference's best tokens.
function candidates(answer, step) {
  const chosen = answer.tokens[step];
  const token = (id) =>
    element(
      "td",
      { class: id === chosen ? "chosen" : "" },
      element("code", {}, spelt(answer.pieces[id]).replace(/^ +| +$/g, (s) => "·".repeat(s.length))),
    );
  const figure = (text) => element("td", { class: "number" }, text);
  const title = (text, n) => element("th", { scope: "col", class: n ? "number" : "" }, text);
  const table = (titles, rows) =>
    element(
      "table",
      { class: titles[0].toLowerCase() },
      element("thead", {}, element("tr", {}, titles.map(title))),
      element("tbody", {}, rows.map((cells) => element("tr", {}, cells))),
    );
  const [ours = [], logprobs, expected] = (answer.target ?? []).map((each) => each[step]);
  const [theirs, theirLogprobs] = answer.reference.map((each) => each[step]);

  function targetCells(id, rank) {
    const known = logprobs[rank] !== null && expected[rank] !== null;
    const off = logprobs[rank] - expected[rank];
    const difference = known ? (off > 0 ? "+" : "") + logprob(off) : "";
    return [token(id), figure(logprob(logprobs[rank])), figure(difference)];
  }

  const ratio = ratioAt(answer, step);
  let heading = `Step ${step}: `;
  if (chosen === undefined) heading += "the answer has ended";
  else if (!Number.isFinite(ratio)) heading += `the ${answer.measure} is not finite`;
  else heading += `${answer.measure} ${ratio.toFixed(1)}× the floor`;
  const onlyChosen = chosen === undefined ? [] : [[token(chosen), figure(""), figure("")]];
  return [
    element("h4", {}, heading),
    table(["Target", "logprob", "off by"], ours.length ? ours.map(targetCells) : onlyChosen),
    table(["Reference", "logprob"], theirs.map((id, rank) => [token(id), figure(logprob(theirLogprobs[rank]))])),
  ];
}

// Return the first step at which a check fails, or null if no failing check names a step.
function firstFlaw(answer) {
  const flawed = answer.flaws.map(([step]) => step).filter((step) => step !== null);
  return flawed.length ? Math.min(...flawed) : null;
}

function worstStep(answer) {
  // The errors tell steps apart whose ratios were rounded to the same figure.
  const isWorse = (a, b) => (ratioAt(answer, a) - ratioAt(answer, b) || answer.errors[a] - answer.errors[b]) > 0;
  return answer.tokens.reduce((worst, _, step) => (isWorse(step, worst) ? step : worst), 0);
}

// Return a node for each target's answer to one request, or undefined for a target with no answer.
// Choosing a step in one node chooses the same step in all of them, and calls `onChoice`. They open
// on `wanted` if some answer has that step, and otherwise on the first bad step or the worst.
function answerViews(answers, wanted, onChoice) {
  const peers = answers.filter(Boolean);
  const showAll = (step) => views.forEach((view) => view?.choose(step));
  const chooseAll = (step) => (showAll(step), onChoice(step));
  const views = answers.map((answer) => answer && answerView(answer, peers, chooseAll));
  const flaws = peers.map(firstFlaw).filter((step) => step !== null);
  const height = (answer) => ratioAt(answer, worstStep(answer)) || 0;
  const starkest = peers.reduce((a, b) => (height(b) > height(a) ? b : a), peers[0]);
  if (wanted !== null && peers.some((answer) => wanted <= answer.tokens.length)) showAll(wanted);
  else if (starkest) showAll(flaws.length ? Math.min(...flaws) : worstStep(starkest));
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
  const box = element("div", { class: "tokens scrolls", role: "group", "aria-label": "The answer's tokens" }, element("div", {}, buttons));
  let current = null;

  function choose(step) {
    current?.removeAttribute("aria-current");
    current?.setAttribute("tabindex", -1);
    current = filled(buttons[Math.min(step, buttons.length - 1)], { tabindex: 0 }, []);
    if (step < buttons.length) current.setAttribute("aria-current", "true");
    const isOver = step > answer.tokens.length;
    panel.replaceChildren(...(isOver ? [element("h4", {}, `Step ${step}: the answer has ended`)] : candidates(answer, step)));
    // A frame later, since the node may not be in the page yet.
    requestAnimationFrame(() => bringInto(box, current));
    chart?.mark(step);
  }

  const node = element(
    "div",
    { class: "answer" },
    box,
    overflowSign(box),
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
