// Draws one case, with the results and the answers of all targets side by side.

const DETAILS = dataOf("details");
const MEDIA = dataOf("media");

const RED = ["fail", "xpass", "error"];

function pictureView(src, alt) {
  function enlarge() {
    const close = element("button", { type: "button" }, "Close");
    byId("enlarged").replaceChildren(element("img", { src, alt }), close);
    byId("enlarged").showModal();
  }
  return element("button", { type: "button", class: "picture", title: "Enlarge", click: enlarge }, element("img", { src, alt }));
}

function assetView([name, modality, key], resize) {
  const [numbers, share] = Object.hasOwn(MEDIA.previews, key) ? MEDIA.previews[key] : [[], "not embedded"];
  const file = name.split(/[\\/]/).pop();
  const shown = numbers.map((number, n) =>
    modality === "audio"
      ? element("audio", { src: MEDIA.uris[number], controls: "", "aria-label": file })
      : pictureView(MEDIA.uris[number], modality === "video" ? `${file}, picture ${n + 1}` : file),
  );
  const caption = [file, resize !== 1 && modality !== "audio" && ` × ${resize}`, share && ` (${share})`];
  return element("figure", { class: modality }, element("div", {}, shown), element("figcaption", { title: name }, caption));
}

function promptView(request) {
  const part = (each) =>
    typeof each === "string" ? each : element("span", { class: "chip" }, `${request.assets[each][1]} ${each + 1}`);
  const message = ([role, parts]) =>
    element("p", { class: "text" }, element("span", { class: "role" }, role), parts.map(part));
  const sampling = request.sampling && element("p", { class: "aside" }, `Sampling: ${request.sampling}.`);
  return element("div", { class: "prompt" }, request.messages.map(message), sampling);
}

function outcomeView(target, [status, ratio, reason, stage, cause, limit], outcome) {
  const line = (text) => text && element("p", {}, text);
  const fine = status === "pass" && ratio !== null && `the error is ${times(ratio)} the noise floor (limit ${times(limit)})`;
  const why = outcome?.reason ?? reason;
  return element(
    "section",
    { class: `outcome ${status}` },
    element("p", {}, badge(status), " ", element("b", {}, target), ": ", why || fine || "it conforms"),
    stage &&
      element(
        "p",
        { class: "diagnosis" },
        element("b", {}, `Stage ${stage}`, cause && `, cause ${cause}`, ". "),
        outcome?.evidence && sentence(outcome.evidence),
      ),
    line(outcome?.change && `It conforms ${outcome.change}, and fails again when that is undone.`),
    outcome?.repeat && (RED.includes(status) || stage) && commandView("Repeat", outcome.repeat),
    outcome?.modules.length > 0 && modulePlot(outcome.modules),
    outcome?.tried.length > 0 &&
      element(
        "details",
        { class: "tried" },
        element("summary", {}, "What the diagnosis did"),
        element("ul", {}, outcome.tried.map((step) => element("li", {}, step))),
        outcome.further && commandView("Go further", outcome.further),
      ),
    line(outcome?.idle && status === "pass" && "It would pass with blank media too."),
    line(outcome?.unsteady && "Its attempts differ. This is the worst."),
    outcome?.log && element("pre", { tabindex: 0, "aria-label": "The end of its log" }, outcome.log),
  );
}

function requestView(request, index, detail, columns, names) {
  const answers = columns.map((column) => detail.outcomes[column].answers[index]);
  const cell = (node, n) => element("div", {}, columns.length > 1 && element("h4", {}, names[columns[n]]), node);
  const body = () =>
    element(
      "div",
      { class: `request${request.assets.length === 1 && columns.length === 1 ? " beside" : ""}` },
      element("div", { class: "media" }, request.assets.map((asset) => assetView(asset, request.resize))),
      element("div", {}, promptView(request), element("div", { class: "columns" }, answerViews(answers).map(cell))),
    );
  if (detail.requests.length === 1) return body();

  // A batch can hold hundreds of requests, so each is drawn when it is opened.
  const failing = answers.some((answer) => answer?.flaws.length);
  const title = `Request ${index + 1} of ${detail.requests.length} `;
  const node = element("details", { class: "part" }, element("summary", {}, title, failing && badge("fail")));
  const draw = () => node.children.length === 1 && node.append(body());
  node.addEventListener("toggle", draw);
  node.open = detail.requests.length <= 4 || columns.some((n) => detail.outcomes[n].request === index);
  if (node.open) draw();
  return node;
}

// Return the node that shows a case. `columns` are the indices of the targets to show, and `names`
// the names of all targets.
function caseView(row, columns, names) {
  const detail = DETAILS[row.index];
  const outcome = (column) => outcomeView(names[column], row.results[column], detail?.outcomes[column]);
  const verdict = (column) =>
    element("span", {}, columns.length > 1 && `${names[column]} `, badge(row.results[column][0]));
  return element(
    "div",
    {},
    element(
      "div",
      { class: "title" },
      element("h2", {}, row.id, row.tags.map((tag) => element("span", { class: "chip" }, tag))),
      columns.map(verdict),
    ),
    element("div", { class: "columns" }, columns.map(outcome)),
    detail
      ? detail.requests.map((request, index) => requestView(request, index, detail, columns, names))
      : element("p", { class: "aside" }, "Its prompt and answer are left out. Run it alone with --only."),
  );
}

// Return all the text of a case that a search looks through, in lower case.
function searchText(row, columns, findings) {
  const detail = DETAILS[row.index];
  const outcomes = columns.map((column) => detail?.outcomes[column] ?? {});
  return [
    [row.id, row.file, row.tags, findings],
    columns.map((column) => row.results[column].slice(2, 5)),
    detail?.requests.map(({ messages, assets }) => [messages, assets.map(([name]) => name)]),
    outcomes.map(({ reason, evidence, change, log, answers }) => [
      [reason, evidence, change, log],
      answers?.map((answer) => answer?.tokens.map((id) => answer.pieces[id]).join("")),
    ]),
  ]
    .flat(Infinity)
    .join(" ")
    .toLowerCase();
}
