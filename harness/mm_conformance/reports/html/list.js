// Draws the list of cases and its filters, and the chosen case beside it.

const PAGE_ROWS = 200;
const CASES = dataOf("cases");
const view = { rows: [], shown: 0, chosen: null, place: {}, texts: new Map() };

// Return the indices of the targets that the target filter lets through.
function columns() {
  const only = CASES.targets.indexOf(view.place.target);
  return only < 0 ? CASES.targets.map((_, column) => column) : [only];
}

// Return those of `columns()` that have a result for a case. Models may have different targets.
const columnsOf = (row) => columns().filter((column) => row.results[column]);

function hasWords(row, words) {
  const key = `${row.index} ${view.place.target}`;
  if (!view.texts.has(key)) view.texts.set(key, searchText(row, columnsOf(row), row.findings.map((n) => CASES.findings[n].text)));
  return words.every((word) => view.texts.get(key).includes(word));
}

function filter() {
  const { status, tag, search, finding } = view.place;
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = columns();
  view.rows = CASES.rows.filter(
    (row) =>
      (!finding || row.findings.includes(Number(finding))) &&
      columnsOf(row).some((column) => !status || row.results[column].status === status) &&
      (!tag || row.tags.includes(tag)) &&
      (!words.length || hasWords(row, words)),
  );
  document.querySelector("main").classList.toggle("many", shown.length > 2);
  const titles = ["Case", ...shown.map((column) => CASES.targets[column])];
  const head = element("tr", {}, titles.map((title) => element("th", { scope: "col" }, title)));
  document.querySelector("#list thead").replaceChildren(head);
  document.querySelector("#list tbody").replaceChildren();
  byId("count").textContent = `${view.rows.length} of ${CASES.rows.length} cases.`;
  byId("filtered").hidden = !LIST_FILTERS.some((name) => view.place[name]);
  byId("filtered").firstChild.textContent = finding ? "Only the cases of one finding are listed." : "";
  view.shown = 0;
  showRows(PAGE_ROWS);
}

// Add rows to the list until it shows `count` cases, or all that pass the filters.
function showRows(count) {
  const shown = columns();
  const cell = ({ status, figure }) =>
    element("td", {}, badge(status), figure && element("span", { class: "ratio" }, `${figure[0]}×`));
  for (; view.shown < Math.min(count, view.rows.length); view.shown++) {
    const place = view.shown;
    const row = view.rows[place];
    const keydown = (event) => {
      const to = moved(event, place, view.rows.length, "ArrowUp", "ArrowDown");
      if (to === undefined) return;
      go({ case: view.rows[to].id }, { replaces: true, scrolls: false });
      view.rows[to].button.focus({ preventScroll: true });
      view.rows[to].button.scrollIntoView({ block: "nearest" });
    };
    row.button = element("button", { type: "button", tabindex: -1, keydown }, row.id);
    const name = element("th", { scope: "row" }, row.button);
    const cells = shown.map((column) => (row.results[column] ? cell(row.results[column]) : element("td", {})));
    document.querySelector("#list tbody").append(element("tr", { click: () => go({ case: row.id }) }, name, cells));
  }
  byId("more").hidden = view.shown === view.rows.length;
}

// Show a case, or else a sentence that says why there is none.
function display(row, why) {
  view.chosen?.button?.removeAttribute("aria-current");
  view.chosen?.button?.setAttribute("tabindex", -1);
  view.chosen = row;
  if (!row) {
    view.rows[0]?.button.setAttribute("tabindex", 0);
    byId("case").replaceChildren(element("p", { class: "outcome error", role: "status" }, why));
    return;
  }
  showRows(view.rows.indexOf(row) + 1);
  filled(row.button, { "aria-current": "true", tabindex: 0 }, []);
  bringInto(byId("list"), row.button.closest("tr"));
  const whole = (text) => (/^\d+$/.test(text) ? Number(text) : null);
  const step = whole(view.place.step);
  const steps = { step, request: (whole(view.place.request) ?? (step === null ? 0 : 1)) - 1, onChoice: keepStep };
  byId("case").replaceChildren(caseView(row, columnsOf(row), CASES.targets, steps));
}

// Apply the filters of a place (see address.js) and show its case. A place that names no case shows
// the first that passes the filters. So does one whose case is filtered out, and it then loses it.
function show(place) {
  const before = view.place;
  view.place = place;
  for (const id of FILTERS) {
    if (byId(id).value !== place[id]) byId(id).value = place[id];
    place[id] = byId(id).value; // This clears a filter whose value the report does not offer.
  }
  if (!CASES.findings.some((_, number) => String(number) === place.finding)) place.finding = "";
  if (LIST_FILTERS.some((name) => before[name] !== place[name])) filter();
  const named = CASES.rows.find((row) => row.id === place.case);
  if (place.case && !named) {
    display(null, `This report has no case "${place.case}". Choose one from the list.`);
    return;
  }
  if (!view.rows.includes(named)) Object.assign(place, NO_CASE);
  display(place.case ? named : view.rows[0], "No case matches the filters.");
}
