// One case: what each target made of it, side by side.

const DETAILS = dataOf("details");
const MEDIA = dataOf("media");

function assetView([name, modality, key], resize) {
  const uris = (Object.hasOwn(MEDIA.previews, key) ? MEDIA.previews[key] : []).map((n) => MEDIA.uris[n]);
  const file = name.split(/[\\/]/).pop();
  const shown = uris.map((src, n) =>
    modality === "audio"
      ? element("audio", { src, controls: "", "aria-label": file })
      : element("img", { src, alt: modality === "video" ? `${file}, frame ${n + 1}` : file }),
  );
  const caption = [file, resize !== 1 && modality !== "audio" && ` × ${resize}`, !uris.length && " (not embedded)"];
  return element("figure", { class: modality }, element("div", {}, shown), element("figcaption", { title: name }, caption));
}

function promptView(request) {
  const part = (each) =>
    typeof each === "string" ? each : element("span", { class: "chip" }, `${request.assets[each][1]} ${each + 1}`);
  const message = ([role, parts]) =>
    element("p", { class: "text" }, element("span", { class: "role" }, role), parts.map(part));
  return element("div", { class: "prompt" }, request.messages.map(message));
}

function outcomeView(target, [status, ratio, reason, stage, cause], outcome) {
  const line = (text) => text && element("p", {}, text);
  const fine = status === "pass" && ratio !== null && `the error is ${times(ratio)} the noise floor`;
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
    line(outcome?.ruledOut.length && `Ruled out: ${outcome.ruledOut.join(", ")}.`),
    line(outcome?.idle && status === "pass" && "It would pass with blank media too."),
    line(outcome?.unsteady && "Its attempts differ. This is the worst."),
    outcome?.log && element("pre", { tabindex: 0, "aria-label": "The end of its log" }, outcome.log),
  );
}

function requestView(request, index, detail, columns, names) {
  const answers = columns.map((column) => detail.outcomes[column].answers[index]);
  const cell = (answer, n) =>
    element(
      "div",
      {},
      columns.length > 1 && element("h4", {}, names[columns[n]]),
      answer && answerView(answer, answers.filter(Boolean)),
    );
  const body = () =>
    element(
      "div",
      { class: `request${request.assets.length === 1 && columns.length === 1 ? " beside" : ""}` },
      element("div", { class: "media" }, request.assets.map((asset) => assetView(asset, request.resize))),
      element("div", {}, promptView(request), element("div", { class: "columns" }, answers.map(cell))),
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

function caseView(row, columns, names) {
  const detail = DETAILS[row.index];
  const outcome = (column) => outcomeView(names[column], row.results[column], detail?.outcomes[column]);
  const repeat = (column) => element("pre", { class: "command" }, detail.outcomes[column].repeat);
  return element(
    "div",
    {},
    element("h2", {}, row.id, row.tags.map((tag) => element("span", { class: "chip" }, tag))),
    element("div", { class: "columns" }, columns.map(outcome)),
    detail
      ? [
          detail.requests.map((request, index) => requestView(request, index, detail, columns, names)),
          element("h3", {}, "Run it again"),
          columns.map(repeat),
        ]
      : element("p", { class: "aside" }, "Its prompt and answer are left out. Run it alone with --only."),
  );
}
