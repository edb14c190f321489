// Draws one case, with the results and the answers of all targets side by side.

const DETAILS = dataOf("details");

const RED = ["fail", "xpass", "error"];

function outcomeView({ name, status, figure, reason, stage, cause, outcome }, ownId) {
  const line = (...parts) => element("p", {}, parts);
  const why = outcome?.reason ?? reason;
  const fine = status === "pass" && figure ? `the error is ${figure[0]}× the noise floor (limit ${figure[1]}×)` : "it conforms";
  return element(
    "section",
    { class: `outcome ${status}` },
    line(badge(status), " ", element("b", {}, name), ": ", hasText(why) ? prose(why) : fine),
    MEANINGS[status] && line(`This case is ${MEANINGS[status]}.`),
    stage &&
      element(
        "p",
        { class: "diagnosis" },
        element("b", {}, `Stage ${stage}`, cause && `, cause ${cause}`, ". "),
        hasText(outcome?.evidence) && sentence(outcome.evidence),
      ),
    hasText(outcome?.change) && line("It conforms ", prose(outcome.change), ", and fails again when that is undone."),
    outcome?.modules.length > 0 && modulePlot(outcome, ownId),
    outcome?.idle && status === "pass" && line("It would pass with blank media too."),
    outcome?.unsteady && line("Its attempts differ, and this is the worst of them."),
  );
}

// Return the commands, the diagnosis's steps and the log of one target, or false if it has none.
// They take the whole width, since a column beside other targets is too narrow for them.
function followUpView({ name, status, stage, outcome }, isNamed) {
  const parts = [
    outcome?.repeat && (RED.includes(status) || stage) && commandView("Repeat", outcome.repeat),
    outcome?.tried.length > 0 &&
      element(
        "details",
        { class: "tried" },
        element("summary", {}, "What the diagnosis did"),
        element("ul", {}, outcome.tried.map((step) => element("li", {}, prose(step)))),
        outcome.further && commandView("Go further", outcome.further),
      ),
    outcome?.log && [element("p", { class: "aside" }, "The end of its log. All of it is in the folder logs."), element("pre", {}, outcome.log)],
  ];
  return parts.some(Boolean) && element("section", { class: `follow-up ${status}` }, isNamed && element("h3", {}, name), parts);
}

// Return the node that shows a case. `columns` are the indices of the targets to show, `names` the
// names of all targets, and `steps` is as for `requestView`.
function caseView(row, columns, names, steps) {
  const detail = DETAILS[row.index];
  const shown = columns.map((n) => ({ name: names[n], ...row.results[n], outcome: detail?.outcomes[n] }));
  const verdict = ({ name, status }) => element("span", {}, shown.length > 1 && `${name} `, badge(status));
  return element(
    "div",
    {},
    element(
      "div",
      { class: "title" },
      element("h2", {}, row.id, row.tags.map((tag) => element("span", { class: "chip" }, tag))),
      shown.map(verdict),
    ),
    element("div", { class: "columns" }, shown.map((each) => outcomeView(each, row.ownId ?? row.id))),
    shown.map((each) => followUpView(each, shown.length > 1)),
    detail
      ? detail.requests.map((_, index) => requestView(detail.requests, index, shown, steps))
      : element("p", { class: "aside" }, "Its prompt and answer are left out. Run it alone with --only."),
  );
}

// Return all the text of a case that a search looks through, in lower case.
function searchText(row, columns, findings) {
  const detail = DETAILS[row.index];
  const outcomes = columns.map((column) => detail?.outcomes[column] ?? {});
  return [
    [row.id, row.file, row.tags, findings],
    columns.map((column) => row.results[column]).map(({ status, reason, stage, cause }) => [
      MEANINGS[status] && `${status} known failure`,
      [reason, stage, cause],
    ]),
    detail?.requests.map(({ messages, fields, assets }) => [messages, fields, assets.map(([name]) => name)]),
    outcomes.map(({ reason, evidence, change, log, answers }) => [
      [reason, evidence, change, log],
      answers?.map((answer) => answer?.tokens.map((id) => answer.pieces[id]).join("")),
    ]),
  ]
    .flat(Infinity)
    .join(" ")
    .toLowerCase();
}
